"""Imports a checkpoint file, with its configuration if it has one."""

from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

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
from roiserve.core.errors import ModelError, quoted
from roiserve.system.documents import read_small

_TRAINERS_CONFIGS = ("config.yaml", "config.yml")  # beside Detectron2's checkpoints
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".safetensors")
_MAX_TO_LIST = 8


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


def from_file(path: Path, choices: Choices, config: Path | None = None) -> ImportedFile:
    checkpoint, placeholders = read_checkpoint(path)
    try:
        layout = recognise(checkpoint, choices.weights)
        if layout.origin == "torchvision" and choices.caffe_style:
            raise ModelError("it is torchvision's, which has no Caffe style")
        if layout.origin == "detectron2" and config is None:
            config = next(filter(Path.is_file, map(path.with_name, _TRAINERS_CONFIGS)), None)

        settings, classes = Settings(choices), checked_class_count(layout)
        source = _read_configuration(checkpoint, layout, config, settings)
        if role := settings.peek("copy"):
            layout = recognise(checkpoint, choices.weights, role)
        stored.read_buffers(layout, settings)
        layout = frozen_norms.with_statistics(layout, settings)
        names = {
            "from the checkpoint": stored.stored_labels(checkpoint),
            **settings.class_names,
            "from COCO, as it is a published model": stored.published_names(
                path, checkpoint, layout
            ),
        }
        labels = choose_labels(classes, choices.labels, names, layout.origin == "torchvision")
        return ImportedFile(_assemble(layout, settings, labels), layout, settings, labels, source)
    except ModelError as error:
        if isinstance(error, NoWeightsError) and placeholders:
            raise ModelError(
                f"{path} holds no state dict, but objects such as {quoted(placeholders[0])}, whose "
                f"code is never run. If it is a whole model that you trust, save its state_dict() "
                f"and import that, or pass the model to roiserve.import_torchvision."
            ) from None
        files = f"{path} with {config}" if config else path
        advice = ""
        if isinstance(error, UnsupportedHeadError):
            advice = ". Pass --boxes-only to import the boxes alone."
        raise ModelError(f"cannot import {files}: {error}{advice}") from None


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
            return "the checkpoint"
        stored.point_out_hyperparameters(checkpoint, settings)
        return ""
    if layout.origin == "torchvision":
        raise ModelError("it is torchvision's, which has no configuration file; use the flags")
    read = read_detectron2 if layout.origin == "detectron2" else read_mmdetection
    read(load_file(config), settings)
    return str(config)
