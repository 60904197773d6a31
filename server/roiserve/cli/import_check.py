"""`roiserve import --check`, which compares an imported R-CNN with its source."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

from roiserve.cli.options import tell
from roiserve.convert.importers.rcnn import checking, comparing
from roiserve.convert.importers.rcnn.files import ImportedFile
from roiserve.core.errors import ModelError
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.images.decoding import decode_file
from roiserve.images.opening import OpenedImage
from roiserve.spec import ImportedSpec
from roiserve.store.folder import load_model

_TOLERATED_SHARE = 0.05  # a near tie in NMS can go either way


class Check(NamedTuple):
    """What the user asked to check on."""

    photos: list[Path]
    source_python: Path | None


def check_file(
    folder: Path, file: ImportedFile, checkpoint: Path, config: Path | None, check: Check
) -> None:
    """Raises `ModelError` unless the folder gives the answers of the checkpoint's framework."""
    spec = file.model.spec
    if spec.origin != "torchvision":
        raise ModelError(f"--check runs torchvision, but this is {spec.origin}'s")
    peer = checking.rebuild(spec, file.layout, file.settings.peek("epsilon"))
    _compare(folder, peer, check.photos)
    tell(
        "The check shows that the weights arrived whole. It cannot see a wrong setting, since "
        "torchvision ran with the same ones, guesses included."
    )


def check_published(folder: Path, name: str, check: Check) -> None:
    """The same for one of torchvision's published models."""
    from roiserve.convert.importers.published import published_model

    _compare(folder, published_model(name), check.photos)


def _compare(folder: Path, peer: Any, photos: Iterable[Path]) -> None:
    engine = CpuEngine(load_model(str(folder)), Plan())
    spec = cast(ImportedSpec, engine.spec)
    matched, unmatched = Counter[str](), Counter[str]()
    for photo in photos:
        image = decode_file(photo, engine.sizing)
        ours = comparing.our_answer(engine.run([image]).instances[0], image.original, spec)
        theirs = checking.torchvisions_answer(
            peer, OpenedImage(photo.read_bytes()).upright()[0], spec
        )
        agreements = comparing.compare_whole(ours, theirs, spec.thresholds)
        for what, (same, different) in agreements.items():
            tell(f"{photo}: {same} {what} match torchvision's, {different} differ")
            matched[what] += same
            unmatched[what] += different
    for what, count in unmatched.items():
        if count > max(1, _TOLERATED_SHARE * matched[what]):
            raise ModelError(f"the imported model does not give torchvision's {what}")
    if not matched["boxes"]:
        tell("Nothing was found in these photos, so the check shows little.")
