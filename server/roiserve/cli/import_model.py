"""`roiserve import`"""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from roiserve.cli.options import OutOption, announce_folder, print_lines
from roiserve.cli.process_setup import tune_process
from roiserve.core.errors import ModelError
from roiserve.system.files import atomic_folder
from roiserve_common.image_files import find_images

if TYPE_CHECKING:
    from roiserve.cli.import_check import CheckOptions
    from roiserve.convert.importers.rcnn.settings import ImportOptions

_MAX_IMAGES = 8
_DARKNET_SUFFIXES = {
    ".cfg": "cfg",
    ".weights": "weights",
    ".backup": "weights",
    ".names": "names",
    ".txt": "names",
}


def _rcnn_option(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="What an R-CNN's weights cannot reveal", **options)


def import_model(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE",
            help="A checkpoint or a trainer's folder, and perhaps its Detectron2 or MMDetection "
            "configuration; a name such as maskrcnn_resnet50_fpn_v2; Darknet's .cfg, .weights and "
            ".names; a DPM's .xml or .mat; or a model folder.",
        ),
    ],
    out: OutOption,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Class names in order, one a line; or coco.")
    ] = None,
    boxes_only: Annotated[
        bool, Option("--boxes-only", help="Leave out an R-CNN's masks and keypoints.")
    ] = False,
    check: Annotated[
        list[Path] | None,
        Option(metavar="PHOTOS", help="A photo or a folder, to compare with the source on."),
    ] = None,
    source_python: Annotated[
        Path | None,
        Option(
            metavar="PYTHON",
            help="The source's interpreter, for --check and to export a backbone that is not ours.",
        ),
    ] = None,
    source_module: Annotated[
        list[str] | None,
        Option(metavar="MODULE", help="A module or .py file of yours, for that Python to import."),
    ] = None,
    calibrate: Annotated[
        Path | None,
        Option(metavar="PHOTOS", help="Typical photos, on which to try the faster precisions."),
    ] = None,
    letterbox: Annotated[
        bool | None, Option("--letterbox/--stretch", help="How a YOLO model takes an image.")
    ] = None,
    short_side: Annotated[int | None, _rcnn_option("Of the input. By default 800.", min=1)] = None,
    long_side: Annotated[int | None, _rcnn_option("Of the input. By default 1333.", min=1)] = None,
    anchor_sizes: Annotated[
        str | None,
        _rcnn_option("Finest level first. By default 32,64,128,256,512.", metavar="LIST"),
    ] = None,
    anchor_ratios: Annotated[
        str | None, _rcnn_option("Height over width. By default 0.5,1,2.", metavar="LIST")
    ] = None,
    proposals: Annotated[
        int | None, _rcnn_option("Before and after NMS. By default 1000.", min=1)
    ] = None,
    mean: Annotated[str | None, _rcnn_option("On the scale 0 to 255.", metavar="R,G,B")] = None,
    std: Annotated[str | None, _rcnn_option("On the same scale.", metavar="R,G,B")] = None,
    epsilon: Annotated[
        float | None,
        _rcnn_option("Of batch normalisation. By default 1e-5 or 0.", min=0, metavar="X"),
    ] = None,
    caffe_style: Annotated[
        bool | None, _rcnn_option("BGR input, and strides in the 1x1 convolutions.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME", help="Which copy to take, if a checkpoint has several.")
    ] = None,
) -> None:
    """Turn an R-CNN, a YOLOv3 or a DPM into a model folder."""
    from roiserve.cli.import_check import CheckOptions
    from roiserve.convert.calibrate import calibrate_folder
    from roiserve.convert.importers.labels import read_labels
    from roiserve.convert.importers.rcnn.settings import ImportOptions
    from roiserve.convert.importers.source_python import SourcePython

    tune_process()
    options = ImportOptions(
        labels=read_labels(labels) if labels else None,
        short_side=short_side,
        long_side=long_side,
        proposals=proposals,
        epsilon=epsilon,
        caffe_style=caffe_style,
        weights=weights,
        boxes_only=boxes_only,
        anchor_sizes=_numbers("--anchor-sizes", anchor_sizes),
        anchor_ratios=_numbers("--anchor-ratios", anchor_ratios),
        mean=_numbers("--mean", mean),
        std=_numbers("--std", std),
    )
    if any(values and 0 < max(values) < 1 for values in (options.mean, options.std)):
        raise BadParameter("--mean and --std are on the scale 0 to 255: multiply yours by 255")
    if source_module and not source_python:
        raise BadParameter("--source-module needs --source-python")
    python = SourcePython(source_python, source_module or ()) if source_python else None
    check_options = CheckOptions(find_images(check or [])[:_MAX_IMAGES], python)
    calibration_images = find_images(calibrate or [])
    with atomic_folder(out) as staging:
        _import_source(sources, options, check_options, letterbox, staging)
        if calibration_images:
            print_lines(*calibrate_folder(staging, calibration_images))
    announce_folder(out)


def print_recorder() -> None:
    """Print a script that records the answers of torchvision, Detectron2 or MMDetection.

    Run it where your model runs today, and give its output to `roiserve compare`.
    """
    print(resources.files("roiserve.convert.importers").joinpath("recorder.py").read_text(), end="")


def _import_source(
    sources: list[str],
    options: "ImportOptions",
    check: "CheckOptions",
    letterbox: bool | None,
    out: Path,
) -> None:
    from roiserve.cli.import_rcnn import import_rcnn
    from roiserve.convert.importers.dpm import importer as dpm
    from roiserve.convert.importers.rcnn.configs.loader import SUFFIXES
    from roiserve.convert.importers.rcnn.settings import ImportOptions
    from roiserve.store.folder import SPEC_FILE, built_in_names, open_folder, save_model

    configs = [Path(source) for source in sources if Path(source).suffix.lower() in SUFFIXES]
    sources = [source for source in sources if Path(source) not in configs]
    if configs and (len(configs), len(sources)) != (1, 1):
        raise ModelError("give one checkpoint, and then its one configuration file")
    first = Path(sources[0])
    is_darknet = len(sources) > 1 or first.suffix.lower() in _DARKNET_SUFFIXES
    is_dpm = first.suffix.lower() in dpm.READERS
    is_folder = sources[0] in built_in_names() or (first / SPEC_FILE).is_file()
    if letterbox is not None and not is_darknet:
        raise ModelError("--letterbox and --stretch are for Darknet's models")
    if not (is_darknet or is_dpm or is_folder):
        import_rcnn(sources[0], configs[0] if configs else None, options, check, out)
    elif any(check) or configs or options != ImportOptions(labels=options.labels):
        raise ModelError(
            "--source-python, --check, a configuration and the settings' flags are for an R-CNN's "
            "checkpoint"
        )
    elif is_darknet:
        _import_darknet(list(map(Path, sources)), options.labels, letterbox, out)
    elif is_folder:
        if options.labels is not None:
            raise ModelError(f"{first} is a model folder; its labels are in its {SPEC_FILE}")
        open_folder(sources[0]).copy_to(out)
    else:
        spec, detector = dpm.from_dpm(_existing(first), options.labels)
        print_lines(f"This is a DPM. Its label is {spec.labels[0]}.")
        save_model(out, spec, detector)


def _import_darknet(
    files: list[Path], labels: Sequence[str] | None, letterbox: bool | None, out: Path
) -> None:
    from roiserve.convert.importers.darknet.importer import from_darknet
    from roiserve.convert.importers.labels import read_labels
    from roiserve.store.folder import save_model

    cfgs, weights, names = (
        [_existing(file) for file in files if _DARKNET_SUFFIXES.get(file.suffix.lower()) == kind]
        for kind in ("cfg", "weights", "names")
    )
    if (len(cfgs), len(weights), len(names)) != (1, 1, len(files) - 2) or len(names) > 1:
        raise ModelError("give one source, or Darknet's .cfg and .weights and perhaps its .names")
    if names and labels is not None:
        raise ModelError(f"give {names[0]} or --labels, not both")
    labels = read_labels(names[0]) if names else labels
    spec, detector = from_darknet(cfgs[0], weights[0], labels, letterbox)
    canvas = spec.preprocessing
    print_lines(
        f"This is a YOLO model, for {canvas.width} by {canvas.height} pixels ({canvas.fit})."
    )
    if labels is None:
        print_lines("Its classes are numbered, since no .names file was given.")
    save_model(out, spec, detector)


def _existing(file: Path) -> Path:
    if not file.is_file():
        raise ModelError(f"{file} is not a file")
    return file


def _numbers(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        raise BadParameter(
            f"{text!r} is not numbers with commas between", param_hint=flag
        ) from None
