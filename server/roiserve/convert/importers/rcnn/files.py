"""Imports a checkpoint file, with its configuration if it has one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from roiserve.convert.importers.labels import Labels, choose_labels
from roiserve.convert.importers.rcnn import frozen_norms, stored
from roiserve.convert.importers.rcnn.assembling import (
    Imported,
    UnsupportedHeadError,
    assemble,
    checked_class_count,
)
from roiserve.convert.importers.rcnn.configs.detectron2 import read_detectron2
from roiserve.convert.importers.rcnn.configs.files import load_file
from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.layouts import Layout, NoWeightsError, recognise
from roiserve.convert.importers.rcnn.settings import Choices, Settings
from roiserve.convert.importers.rcnn.unpickling import read_checkpoint
from roiserve.convert.importers.resource_limits import CapError, Caps, run_capped
from roiserve.core.errors import ModelError, quoted
from roiserve.system.parsers import read_small

_TRAINERS_CONFIGS = ("config.yaml", "config.yml")  # beside Detectron2's checkpoints
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".safetensors")
_MAX_TO_LIST = 8
_STORED = "the checkpoint"
# The caps on reading, which grow with the checkpoint's size.
_BASE_SECONDS, _BYTES_PER_SECOND = 4, 20e6
_BASE_BYTES, _COPIES_OF_A_FILE = 256 << 20, 6


class ImportedFile(NamedTuple):
    model: Imported
    layout: Layout
    settings: Settings
    labels: Labels
    config: str
    """Where its configuration was read from. Empty if it has none."""


def checkpoint_in(folder: Path) -> Path:
    """The last checkpoint in the folder that a trainer wrote, or the only one in any other."""
    files = {
        file.name: file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in _CHECKPOINT_SUFFIXES and file.is_file()
    }
    for name in ("model_final.pth", _last_checkpoint(folder), "latest.pth"):
        if name in files:
            return files[name]
    if len(files) == 1:
        return files.popitem()[1]
    if not files:
        raise ModelError(f"{folder} has neither a checkpoint nor a model.json")
    listed = ", ".join(map(quoted, list(files)[:_MAX_TO_LIST]))
    raise ModelError(f"{folder} has {len(files)} checkpoints, such as {listed}. Name one of them.")


def _last_checkpoint(folder: Path) -> str:
    """The name in the trainer's note, which may hold a path on the machine that trained it."""
    try:
        return PureWindowsPath(read_small(folder / "last_checkpoint").decode().strip()).name
    except (OSError, ValueError):
        return ""


class _Read(NamedTuple):
    layout: Layout
    settings: Settings
    config: str
    stored_labels: list[str] | None
    checkpoint: Any


def from_file(path: Path, choices: Choices, config: Path | None = None) -> ImportedFile:
    size = path.stat().st_size
    caps = Caps(_BASE_SECONDS + size / _BYTES_PER_SECOND, _BASE_BYTES + _COPIES_OF_A_FILE * size)
    try:  # what it reads cannot be sent back, so this process reads it again
        run_capped(partial(_rehearse, path, choices, config), caps)
    except CapError as error:
        raise ModelError(f"cannot import {_named(path, config)}: {error}") from None

    layout, settings, source, own_names, checkpoint = _read(path, choices, config)
    with _explained(path, source if source != _STORED else None):
        names = {
            "from the checkpoint": own_names,
            **settings.class_names,
            "from COCO, as it is a published model": stored.published_names(
                path, checkpoint, layout
            ),
        }
        classes = checked_class_count(layout)
        labels = choose_labels(classes, choices.labels, names, layout.origin == "torchvision")
        return ImportedFile(_assemble(layout, settings, labels), layout, settings, labels, source)


def _rehearse(path: Path, choices: Choices, config: Path | None) -> None:
    torch.set_num_threads(1)  # each thread's stack would count towards the cap
    _read(path, choices, config)


def _read(path: Path, choices: Choices, config: Path | None) -> _Read:
    """All the steps whose cost the files' contents decide, and not their size."""
    checkpoint, placeholders = read_checkpoint(path)
    with _explained(path, config, placeholders):
        layout = recognise(checkpoint, choices.weights)
        if layout.origin == "torchvision" and choices.caffe_style:
            raise ModelError("it is torchvision's, which has no Caffe style")
    if layout.origin == "detectron2" and config is None:
        config = next(filter(Path.is_file, map(path.with_name, _TRAINERS_CONFIGS)), None)

    with _explained(path, config):
        checked_class_count(layout)
        settings = Settings(choices)
        source = _read_configuration(checkpoint, layout, config, settings)
        if role := settings.peek("copy"):
            layout = recognise(checkpoint, choices.weights, role)
        stored.read_buffers(layout, settings)
        layout = frozen_norms.with_statistics(layout, settings)
        return _Read(layout, settings, source, stored.stored_labels(checkpoint), checkpoint)


@contextmanager
def _explained(
    path: Path, config: Path | str | None, placeholders: Sequence[str] = ()
) -> Iterator[None]:
    """Adds the files' names to an error, and what to do next."""
    try:
        yield
    except ModelError as error:
        if isinstance(error, NoWeightsError) and placeholders:
            raise ModelError(
                f"{path} holds no state dict, but objects such as {quoted(placeholders[0])}, whose "
                f"code is never run. If it is a whole model that you trust, save its state_dict() "
                f"and import that, or pass the model to roiserve.import_torchvision."
            ) from None
        advice = ""
        if isinstance(error, UnsupportedHeadError):
            advice = ". Pass --boxes-only to import the boxes alone."
        raise ModelError(f"cannot import {_named(path, config)}: {error}{advice}") from None


def _named(path: Path, config: Path | str | None) -> str:
    return f"{path} with {config}" if config else str(path)


def _assemble(layout: Layout, settings: Settings, labels: Labels) -> Imported:
    guesses_zero = settings.peek("epsilon") is None and frozen_norms.may_have_zero_epsilon(layout)
    if guesses_zero:
        settings.get("epsilon", 0.0)
    model = assemble(layout, settings, labels)
    if guesses_zero:
        frozen_norms.warn_if_epsilon_matters(model, layout, settings, labels)
    return model


def _read_configuration(
    checkpoint: Any, layout: Layout, config: Path | None, settings: Settings
) -> str:
    """Adds to `settings` from the file, or else from the checkpoint. Returns which it was."""
    stored.read_version(checkpoint, settings)
    if config is None:
        if layout.origin == "mmdetection" and stored.read_stored_config(checkpoint, settings):
            return _STORED
        stored.point_out_hyperparameters(checkpoint, settings)
        return ""
    if layout.origin == "torchvision":
        raise ModelError("it is torchvision's, which has no configuration file; use the flags")
    read = read_detectron2 if layout.origin == "detectron2" else read_mmdetection
    read(load_file(config), settings)
    return str(config)
