"""`roiserve import --check`, which compares an imported R-CNN with its source."""

import json
import logging
import shutil
import subprocess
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
from roiserve.core.errors import ImageError, ModelError
from roiserve.images.decoder import decode_full_size
from roiserve_common.terminal import printable

_log = logging.getLogger(__name__)
_STDERR_TAIL_LINES = 20
_Record = Callable[[Sequence[Path]], dict[str, Any]]
"""Runs the source on image files, and gives its recording."""


class CheckOptions(NamedTuple):
    """What the user asked to check on."""

    images: list[Path]
    source_python: Path | None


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
    _check(folder, check.images, record, advice)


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


def _check(folder: Path, images: list[Path], record: _Record, advice: str) -> None:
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
    if not comparison.objects:
        raise ModelError("--check needs photos in which the model finds something")
    if not comparison.agrees:
        raise ModelError(f"the imported model does not give its source's answers{advice}")


def _save_decoded(photo: Path, copy: Path) -> None:
    try:
        image = decode_full_size(photo.read_bytes())
    except ImageError as error:
        raise ImageError(f"{photo}: {error}") from error
    image.info.clear()
    image.save(copy, compress_level=1)


def _record_torchvision(model: Any, python: Path | None, images: Sequence[Path]) -> dict[str, Any]:
    if python is None:
        return recorder.record(recorder.torchvision_source(model), images)
    with TemporaryDirectory() as scratch:
        whole_model = Path(scratch, "model.pth")
        torch.save(model, whole_model)
        return _run_recorder(python, "torchvision", whole_model, None, images)


def _run_recorder(
    python: Path, framework: str, checkpoint: Path, config: Path | None, images: Sequence[Path]
) -> dict[str, Any]:
    print_lines(f"Running {framework} with {python}.")
    with TemporaryDirectory() as scratch:
        script = shutil.copy(recorder.__file__, scratch)  # or its neighbours could be imported
        out = Path(scratch, "answers.json")
        command: list[str | Path] = [python, script, framework, checkpoint.absolute(), *images]
        command.append(f"--out={out}")
        if config:
            command.append(f"--config={config}")
        try:
            run = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise ModelError(f"cannot run --source-python {python}: {error.strerror}") from None
        if run.returncode or not out.is_file():
            *context, cause = run.stderr.strip().splitlines() or [f"status {run.returncode}"]
            for line in context[-_STDERR_TAIL_LINES:]:
                _log.warning("%s", printable(line))
            raise ModelError(f"{python} could not run {framework}: {cause.removeprefix('error: ')}")
        recording: dict[str, Any] = json.loads(out.read_text())
        return recording
