"""`roiserve import`"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from roiserve.cli.options import OutOption
from roiserve.errors import ImageError, ModelError
from roiserve.files import whole_folder
from roiserve_client._folders import find_photos

if TYPE_CHECKING:
    from roiserve.models.importers.describing import Choices
    from roiserve.models.importers.files import ImportedFile
    from roiserve.models.spec import ImportedSpec

_MOST_PHOTOS = 8
_TOLERATED_SHARE = 0.05  # a near tie in NMS can go either way


def _hidden_setting(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="What the weights cannot reveal", **options)


def import_model(
    source: Annotated[
        str,
        Argument(help="A checkpoint, a model folder, or a name such as fasterrcnn_resnet50_fpn."),
    ],
    out: OutOption,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Class names in order, one a line.")
    ] = None,
    check: Annotated[
        list[Path] | None,
        Option(metavar="PHOTOS", help="A photo or a folder, to compare with torchvision on."),
    ] = None,
    calibrate: Annotated[
        Path | None, Option(metavar="PHOTOS", help="A folder of typical photos, for int8.")
    ] = None,
    short_side: Annotated[int | None, _hidden_setting("By default 800.", min=1)] = None,
    long_side: Annotated[int | None, _hidden_setting("By default 1333.", min=1)] = None,
    anchor_sizes: Annotated[
        str | None, _hidden_setting("Finest level first. By default 32,64,128,256,512.")
    ] = None,
    anchor_ratios: Annotated[
        str | None, _hidden_setting("Height over width. By default 0.5,1,2.")
    ] = None,
    proposals: Annotated[
        int | None, _hidden_setting("Before and after NMS. By default 1000.", min=1)
    ] = None,
    mean: Annotated[str | None, _hidden_setting("R,G,B, on the scale 0 to 255.")] = None,
    std: Annotated[str | None, _hidden_setting("R,G,B, on the scale 0 to 255.")] = None,
    epsilon: Annotated[
        float | None, _hidden_setting("Of batch normalisation. By default 1e-5.", min=0)
    ] = None,
    caffe_style: Annotated[
        bool | None, _hidden_setting("BGR input, and strides in the 1x1 convolutions.")
    ] = None,
) -> None:
    """Turn a Faster R-CNN from torchvision, Detectron2 or MMDetection into a model folder."""
    from roiserve.models.calibrating import calibrate_folder
    from roiserve.models.folder import open_folder
    from roiserve.models.importers.describing import Choices
    from roiserve.models.importers.labels import read_labels

    choices = Choices(
        labels=read_labels(labels) if labels else None,
        short_side=short_side,
        long_side=long_side,
        proposals=proposals,
        epsilon=epsilon,
        caffe_style=caffe_style,
        anchor_sizes=_numbers("--anchor-sizes", anchor_sizes),
        anchor_ratios=_numbers("--anchor-ratios", anchor_ratios),
        mean=_numbers("--mean", mean),
        std=_numbers("--std", std),
    )
    if any(values and 0 < max(values) < 1 for values in (choices.mean, choices.std)):
        raise BadParameter("--mean and --std are on the scale 0 to 255: multiply yours by 255")
    photos = find_photos(check or [])[:_MOST_PHOTOS]
    typical = find_photos(calibrate or [])
    with whole_folder(out) as staging:
        if Path(source).is_dir():
            if photos or choices != Choices():
                raise ModelError(f"{source} is a model folder, so it takes only --calibrate")
            open_folder(source).copy_to(staging)
        else:
            _import_faster_rcnn(source, choices, photos, staging)
        if typical:
            calibrate_folder(staging, typical)
    print(f"Wrote {out}. To serve it: roiserve serve {out.absolute()}")


def _import_faster_rcnn(source: str, choices: "Choices", photos: list[Path], out: Path) -> None:
    from roiserve.models.folder import save_model
    from roiserve.models.importers import checking, live
    from roiserve.models.importers.describing import Choices
    from roiserve.models.importers.files import from_file

    if Path(source).is_file():
        file = from_file(Path(source), choices)
        model = file.model
        print(*_assumptions(file), sep="\n")
        if photos and model.spec.origin != "torchvision":
            raise ModelError(f"--check runs torchvision, but this is {model.spec.origin}'s")
        peer = photos and checking.rebuild(model.spec, file.layout.weights, file.epsilon)
    elif source in live.PUBLISHED:
        if choices != Choices(labels=choices.labels):
            raise ModelError(f"{source} has settings of its own, so it takes only --labels")
        peer = live.published_model(source)
        model = live.from_live_model(peer, choices.labels)
    else:
        raise ModelError(f"{source} is neither a file nor one of {', '.join(live.PUBLISHED)}")
    save_model(out, model.spec, model.detector)
    if photos:
        _check(out, model.spec, peer, photos)


def _numbers(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        raise BadParameter(
            f"{text!r} is not numbers with commas between", param_hint=flag
        ) from None


def _assumptions(file: "ImportedFile") -> Iterable[str]:
    def listed(numbers: Iterable[float]) -> str:
        return ",".join(f"{number:g}" for number in numbers)

    spec = file.model.spec
    sizing, proposals = spec.preprocessing, spec.proposals
    sizes = [size for level in dict.fromkeys(proposals.anchor_sizes) for size in level]
    yield f"This is {spec.origin}'s Faster R-CNN, on {spec.backbone.trunk}."
    yield f"The names of its {len(spec.labels)} classes are {file.source_of_labels}."
    if file.layout.has_other_heads:
        yield "Its mask or keypoint head is left out."
    yield "These settings are assumed, or read from the file. If yours differ, import with them:"
    yield f"  --short-side {sizing.short_side} --long-side {sizing.long_side}"
    yield f"  --anchor-sizes {listed(sizes)} --anchor-ratios {listed(proposals.anchor_ratios[0])}"
    yield f"  --mean {listed(sizing.mean)} --std {listed(sizing.std)}"
    yield f"  --proposals {proposals.post_nms_top_n} --epsilon {file.epsilon:g}"
    if spec.origin != "torchvision":
        yield f"  --{'' if spec.backbone.stride_in_1x1 else 'no-'}caffe-style"
    if spec.backbone.trunk.startswith("mobilenet"):
        yield "The 320 model needs --short-side 320 --long-side 640 --proposals 150."


def _check(folder: Path, spec: "ImportedSpec", peer: Any, photos: Iterable[Path]) -> None:
    from roiserve.engines.pytorch import torch_engine
    from roiserve.images.decoding import decode
    from roiserve.images.opening import OpenedImage
    from roiserve.models.folder import load_model
    from roiserve.models.importers.checking import compare, torchvisions_answer

    engine = torch_engine(replace(load_model(str(folder)), name="The import"), "cpu", "fp32")
    matched = unmatched = 0
    for photo in photos:
        try:
            data = photo.read_bytes()
            (ours,) = engine.run([decode(data, spec.preprocessing.sizing)]).found
        except ImageError as error:
            raise ImageError(f"{photo}: {error}") from error
        theirs = torchvisions_answer(peer, OpenedImage(data).upright()[0], spec.labels)
        agreement = compare(ours, theirs, spec.thresholds)
        print(
            f"{photo}: {agreement.matched} boxes match torchvision's, {agreement.unmatched} differ"
        )
        matched, unmatched = matched + agreement.matched, unmatched + agreement.unmatched
    if unmatched > max(1, _TOLERATED_SHARE * matched):
        raise ModelError("the imported model does not give torchvision's answers")
    if not matched:
        print("Nothing was found in these photos, so the check shows little.")
