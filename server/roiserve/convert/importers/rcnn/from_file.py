"""Imports a checkpoint file, with its configuration if it has one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from roiserve.convert.importers.rcnn.assembly.assemble import (
    ImportedModel,
    assemble,
)
from roiserve.convert.importers.rcnn.assembly.epsilon_check import warn_if_epsilon_matters
from roiserve.convert.importers.rcnn.description import Description, Weights
from roiserve.convert.importers.rcnn.exported_backbone import export_from_source
from roiserve.convert.importers.rcnn.refusals import (
    RefusalError,
    UnsupportedBackboneError,
    as_refusal,
    default_next_step,
)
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
from roiserve.convert.importers.source_python import SourcePython
from roiserve.core.errors import ModelError, quoted
from roiserve.system.parsers import read_bounded

if TYPE_CHECKING:
    import onnx

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".safetensors")
_MAX_TO_LIST = 8
_IMPORT_IT_LIVE = "Pass the live model to roiserve.import_torchvision, which takes any backbone."
_NAME_ITS_CONFIG = (
    f"Name its configuration after the checkpoint. {UnsupportedBackboneError.next_step}"
)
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
    exported_backbone: "onnx.ModelProto | None"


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


def import_file(
    path: Path,
    options: ImportOptions,
    config: Path | None = None,
    python: SourcePython | None = None,
) -> ImportedFile:
    """`python` is run only if the backbone or the neck is not one of ours, to export them."""
    size = path.stat().st_size
    limits = ResourceLimits(
        _BASE_SECONDS + size / _BYTES_PER_SECOND, _BASE_BYTES + _MEMORY_PER_FILE_BYTE * size
    )
    try:  # what it reads cannot be sent back, so this process reads it again
        run_with_limits(partial(_dry_run, path, options, config), limits)
    except ResourceLimitError as error:
        raise _cannot_import(path, config, error) from None

    read = partial(_read, path, *read_checkpoint(path), options, config)
    try:
        return _import(path, read(), options)
    except UnsupportedBackboneError as error:
        fault = error.with_traceback(None)
    contents = read(fault.reason)  # a fault in the heads matters more, as no export would mend it
    if python is None:
        raise _cannot_import(path, contents.config_file, fault)
    return _import(path, contents, options, python)


def _import(
    path: Path, contents: _FileContents, options: ImportOptions, python: SourcePython | None = None
) -> ImportedFile:
    """With `python`, the backbone is exported."""
    checkpoint, state_dict, weights, settings, config, has_config = contents
    with _explain_errors(path, config):
        source, classes = state_dict.source, weights.class_count
        stored_names = {
            "from the checkpoint": find_class_names(checkpoint),
            **settings.class_names,
            "from COCO, as it is a published model": source.model_zoo_class_names(
                path, checkpoint, classes
            ),
        }
        with default_next_step("--labels takes a file with a name for each class, one a line."):
            labels = source.choose_labels(weights, options.labels, stored_names)
        graph = export_from_source(python, path, config, state_dict, settings) if python else None
        description = Description(source.origin, weights, settings, labels)
        model = assemble(description)
        warn_if_epsilon_matters(model, description)
    return ImportedFile(model, description, state_dict, config, has_config, graph)


def _dry_run(path: Path, options: ImportOptions, config: Path | None) -> None:
    torch.set_num_threads(1)  # each thread's stack would count towards the limit
    read = partial(_read, path, *read_checkpoint(path), options, config)
    try:
        contents = read()
    except UnsupportedBackboneError as error:
        contents = read(error.reason)
    find_class_names(contents.checkpoint)


def _read(
    path: Path,
    checkpoint: Any,
    placeholders: Sequence[str],
    options: ImportOptions,
    config: Path | None,
    backbone_fault: str = "",
) -> _FileContents:
    """The steps whose cost the files' contents decide, and not their size.

    `backbone_fault` is why we cannot build its backbone. Then only the rest is read.
    """
    settings = ImportSettings(options, exports_backbone=bool(backbone_fault))
    find = partial(find_state_dict, checkpoint, options.weights, heads_only=bool(backbone_fault))
    with _explain_errors(path, config, placeholders):
        state_dict = find()
    source = state_dict.source
    config = config or source.find_config(path)

    with _explain_errors(path, config):
        reject_unsupported_layers(state_dict.weights)
        has_config = source.read_config(checkpoint, config, settings)
        if backbone_fault and not source.has_config_files:
            raise RefusalError(backbone_fault, _IMPORT_IT_LIVE)
        if backbone_fault and not has_config:
            raise RefusalError(backbone_fault, _NAME_ITS_CONFIG)
        if not has_config:
            warn_of_hyperparameters(checkpoint, settings)
        if role := settings.peek("copy"):
            state_dict = find(role)
        weights = source.add_defaults(state_dict.weights, state_dict.tensors, settings)
    return _FileContents(checkpoint, state_dict, weights, settings, config, has_config)


@contextmanager
def _explain_errors(
    path: Path, config: Path | None, placeholders: Sequence[str] = ()
) -> Iterator[None]:
    """Adds the files' names to an error, and what to do next."""
    try:
        yield
    except UnsupportedBackboneError:  # that is not the end, since its source may export it
        raise
    except ModelError as error:
        if isinstance(error, NoWeightsError) and placeholders:
            raise ModelError(
                f"{path} holds no state dict, but objects such as {quoted(placeholders[0])}, whose "
                f"code is never run. If it is a whole model that you trust, save its state_dict() "
                f"and import that, or pass the model to roiserve.import_torchvision."
            ) from None
        raise _cannot_import(path, config, error) from None


def _cannot_import(path: Path, config: Path | None, error: ModelError) -> ModelError:
    files = f"{path} with {config}" if config else path
    return ModelError(f"cannot import {files}: {as_refusal(error)}")
