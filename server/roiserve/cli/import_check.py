"""`roiserve import --check`, which compares an imported R-CNN with its source."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from roiserve.cli.compare_runner import compare_and_report
from roiserve.cli.options import print_lines
from roiserve.convert.importers import recorder
from roiserve.convert.importers.pretrained import pretrained_model
from roiserve.convert.importers.rcnn import torchvision_reference
from roiserve.convert.importers.rcnn.from_file import ImportedFile
from roiserve.convert.importers.source_python import SourcePython
from roiserve.core.errors import ImageError, ModelError
from roiserve.engines.autotune.measurement import SAMPLE_IMAGES
from roiserve.images.decoder import decode_full_size

_log = logging.getLogger(__name__)
# Heights and widths, which a model that resizes puts on canvases of different shapes.
_SAMPLE_SIZES = ((300, 400), (420, 250), (130, 500))
_Record = Callable[[Sequence[Path]], dict[str, Any]]
"""Runs the source on image files, and gives its recording."""


class CheckOptions(NamedTuple):
    """What the user asked to check on."""

    images: list[Path]
    source_python: SourcePython | None


def check_file(folder: Path, file: ImportedFile, checkpoint: Path, check: CheckOptions) -> None:
    """Raises `ModelError` unless the folder gives the answers of the checkpoint's framework."""
    source = file.state_dict.source
    if not source.has_config_files:  # only torchvision, which we can build here
        model = torchvision_reference.rebuild(file)
        _check_torchvision(folder, model, check)
        print_lines(
            "The check shows that the weights arrived whole. It cannot see a wrong setting, since "
            "torchvision ran with the same ones, guesses included."
        )
        return
    if not file.has_config:
        raise ModelError(
            "--check runs the source on its own configuration. Name that file after the checkpoint."
        )
    if not check.source_python:  # never a default, since the source runs the code in its files
        raise ModelError(
            f"--check needs --source-python with an interpreter that has {source.origin}. If that "
            f"is on another machine, `roiserve recorder` prints a script to run there."
        )
    record = partial(
        _run_recorder, check.source_python, source.origin, checkpoint, file.config_file
    )
    advice = ". It ran on its own configuration and its usual copy of the weights, with no flags."
    if not file.exported_backbone:
        _check(folder, check.images, record, advice)
        return
    with TemporaryDirectory() as scratch:
        images = check.images + _write_samples(Path(scratch))
        _check(folder, images, record, advice, needs_objects=bool(check.images))


def check_published(folder: Path, name: str, check: CheckOptions) -> None:
    """The same for one of torchvision's published models."""
    _check_torchvision(folder, pretrained_model(name), check)


def _check_torchvision(folder: Path, model: Any, check: CheckOptions) -> None:
    advice = ""
    if check.source_python:
        advice = (
            ". An old torchvision, such as 0.14, makes some photos a pixel smaller than today's "
            "does. To rule that out, check again without --source-python."
        )
    _check(folder, check.images, partial(_record_torchvision, model, check.source_python), advice)


def _write_samples(folder: Path) -> list[Path]:
    """The bundled images, each at another size."""
    samples = [folder / f"{image.stem}.png" for image in SAMPLE_IMAGES]
    for path, sample, (height, width) in zip(SAMPLE_IMAGES, samples, _SAMPLE_SIZES, strict=True):
        decode_full_size(path.read_bytes()).resize((width, height)).save(sample)
    return samples


def _check(
    folder: Path, images: list[Path], record: _Record, advice: str, needs_objects: bool = True
) -> None:
    with TemporaryDirectory() as scratch:
        # The source may not read every format, nor turn an image upright, so it gets plain copies.
        copies = [Path(scratch, f"{number}.png") for number in range(len(images))]
        for photo, copy in zip(images, copies, strict=True):
            _save_decoded(photo, copy)
        recording = record(copies)
        for image, photo in zip(recording["images"], images, strict=True):
            image["file_name"] = photo.as_posix()
        answers = Path(scratch, "{framework}-{version}.json".format_map(recording["info"]))
        answers.write_text(json.dumps(recording))
        comparison = compare_and_report(str(answers), str(folder), images)
    if not (comparison.objects or comparison.unanswered):
        if needs_objects:
            raise ModelError("--check needs photos in which the model finds something")
        _log.warning(
            "warning: the model finds nothing in the bundled images, so only its backbone has been "
            "compared. To compare its heads too, pass --check with photos of yours."
        )
    elif not comparison.agrees:
        raise ModelError(f"the imported model does not give its source's answers{advice}")


def _save_decoded(photo: Path, copy: Path) -> None:
    try:
        image = decode_full_size(photo.read_bytes())
    except ImageError as error:
        raise ImageError(f"{photo}: {error}") from error
    image.info.clear()
    image.save(copy, compress_level=1)


def _record_torchvision(
    model: Any, python: SourcePython | None, images: Sequence[Path]
) -> dict[str, Any]:
    if python is None:
        return recorder.record(recorder.torchvision_source(model), images)
    with TemporaryDirectory() as scratch:
        whole_model = Path(scratch, "model.pth")
        torch.save(model, whole_model)
        return _run_recorder(python, "torchvision", whole_model, None, images)


def _run_recorder(
    python: SourcePython,
    framework: str,
    checkpoint: Path,
    config: Path | None,
    images: Sequence[Path],
) -> dict[str, Any]:
    print_lines(f"Running {framework} with {python.path}.")
    return python.record(framework, checkpoint, config, images)
