"""Imports a checkpoint file, with its configuration if it has one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from roiserve.convert.importers.rcnn.assembly.assemble import (
    ImportedModel,
    UnsupportedHeadError,
    assemble,
)
from roiserve.convert.importers.rcnn.assembly.epsilon_check import warn_if_epsilon_matters
from roiserve.convert.importers.rcnn.description import Description, Weights
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.convert.importers.rcnn.sources.metadata import (
    find_class_names,
    warn_of_hyperparameters,
)
from roiserve.convert.importers.rcnn.sources.state_dict import (
    NoWeightsError,
    StateDict,
    find_state_dict,
)
from roiserve.convert.importers.rcnn.sources.unpickler import read_checkpoint
from roiserve.convert.importers.rcnn.sources.unsupported import reject_unsupported_layers
from roiserve.convert.importers.resource_limits import (
    ResourceLimitError,
    ResourceLimits,
    run_with_limits,
)
from roiserve.core.errors import ModelError, quoted
from roiserve.system.parsers import read_bounded

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".safetensors")
_MAX_TO_LIST = 8
# The limits on reading, which grow with the checkpoint's size.
_BASE_SECONDS, _BYTES_PER_SECOND = 4, 20e6
_BASE_BYTES, _MEMORY_PER_FILE_BYTE = 256 << 20, 6


class ImportedFile(NamedTuple):
    model: ImportedModel
    description: Description
    state_dict: StateDict
    config_file: Path | None
    has_config: bool
    """Whether it has a configuration, in that file or in the checkpoint."""


def find_checkpoint(folder: Path) -> Path:
    """The last checkpoint in the folder that a trainer wrote, or the only one in any other."""
    files = {
        file.name: file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in _CHECKPOINT_SUFFIXES and file.is_file()
        if file.name != "config.yaml.pkl"  # Detectron2's copy of a LazyConfig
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
        return PureWindowsPath(read_bounded(folder / "last_checkpoint").decode().strip()).name
    except (OSError, ValueError):
        return ""


class _FileContents(NamedTuple):
    checkpoint: Any
    state_dict: StateDict
    weights: Weights
    settings: ImportSettings
    config_file: Path | None
    has_config: bool


def import_file(path: Path, options: ImportOptions, config: Path | None = None) -> ImportedFile:
    size = path.stat().st_size
    limits = ResourceLimits(
        _BASE_SECONDS + size / _BYTES_PER_SECOND, _BASE_BYTES + _MEMORY_PER_FILE_BYTE * size
    )
    try:  # what it reads cannot be sent back, so this process reads it again
        run_with_limits(partial(_dry_run, path, options, config), limits)
    except ResourceLimitError as error:
        raise ModelError(f"cannot import {_file_names(path, config)}: {error}") from None

    checkpoint, state_dict, weights, settings, config, has_config = _read(path, options, config)
    with _explain_errors(path, config):
        source, classes = state_dict.source, weights.class_count
        stored_names = {
            "from the checkpoint": find_class_names(checkpoint),
            **settings.class_names,
            "from COCO, as it is a published model": source.model_zoo_class_names(
                path, checkpoint, classes
            ),
        }
        labels = source.choose_labels(weights, options.labels, stored_names)
        description = Description(source.origin, weights, settings, labels)
        model = assemble(description)
        warn_if_epsilon_matters(model, description)
    return ImportedFile(model, description, state_dict, config, has_config)


def _dry_run(path: Path, options: ImportOptions, config: Path | None) -> None:
    torch.set_num_threads(1)  # each thread's stack would count towards the limit
    find_class_names(_read(path, options, config).checkpoint)


def _read(path: Path, options: ImportOptions, config: Path | None) -> _FileContents:
    """The steps whose cost the files' contents decide, and not their size."""
    checkpoint, placeholders = read_checkpoint(path)
    with _explain_errors(path, config, placeholders):
        state_dict = find_state_dict(checkpoint, options.weights)
    source = state_dict.source
    config = config or source.find_config(path)

    with _explain_errors(path, config):
        reject_unsupported_layers(state_dict.weights.file_keys.values())
        settings = ImportSettings(options)
        has_config = source.read_config(checkpoint, config, settings)
        if not has_config:
            warn_of_hyperparameters(checkpoint, settings)
        if role := settings.peek("copy"):
            state_dict = find_state_dict(checkpoint, options.weights, role)
        weights = source.add_defaults(state_dict.weights, state_dict.tensors, settings)
    return _FileContents(checkpoint, state_dict, weights, settings, config, has_config)


@contextmanager
def _explain_errors(
    path: Path, config: Path | None, placeholders: Sequence[str] = ()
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
        raise ModelError(f"cannot import {_file_names(path, config)}: {error}{advice}") from None


def _file_names(path: Path, config: Path | None) -> str:
    return f"{path} with {config}" if config else str(path)
