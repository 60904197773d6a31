"""Finds the state dict in a checkpoint, and tells which source it is from."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from roiserve.convert.importers.rcnn.description import Weights, is_of_backbone
from roiserve.convert.importers.rcnn.refusals import RefusalError, UnsupportedModelError
from roiserve.convert.importers.rcnn.sources.base import Source
from roiserve.convert.importers.rcnn.sources.detectron2 import Detectron2
from roiserve.convert.importers.rcnn.sources.metadata import nested_dicts
from roiserve.convert.importers.rcnn.sources.mmdetection import MMDetection
from roiserve.convert.importers.rcnn.sources.torchvision import Torchvision
from roiserve.convert.importers.rcnn.sources.unsupported import identify_unsupported_model
from roiserve.core.errors import ModelError, quoted

SOURCES = (Torchvision(), Detectron2(), MMDetection())
_MARKERS = [(source, key) for source in SOURCES for key in source.marker_keys]
# What `torch.compile`, `DataParallel` and their like put into keys, wherever they wrap a module.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_(checkpoint|fsdp)_wrapped_module)\.")
_NOT_WEIGHTS = re.compile(
    r"num_batches_tracked|cell_anchors|^(pixel_|data_preprocessor\.|ema_|n_averaged$)|loss_normalizer"
)
_EMA_NAME = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|teacher|averaged", re.IGNORECASE)


class NoWeightsError(UnsupportedModelError):
    """A checkpoint holds no state dict at all."""


class _StateDictCandidate(NamedTuple):
    """One set of a detector's weights: the keys of `holder` that start with `prefix`."""

    holder: Mapping[str, Any]
    prefix: str
    source: Source


class StateDict(NamedTuple):
    """One detector's tensors, as they were found in a checkpoint."""

    source: Source
    tensors: dict[str, Tensor]
    """Under the framework's own names, with no prefix or wrapper."""
    weights: Weights
    """The same under our names, without the buffers that are no weights."""
    note: str
    """If the file has several copies of the weights, a sentence on which one this is."""


def find_state_dict(
    checkpoint: Any, chosen: str | None = None, role: str = "", heads_only: bool = False
) -> StateDict:
    """`chosen` is the name of the copy to take. Otherwise one whose name ends in `role` wins.

    `heads_only` leaves the backbone and the neck out of its `weights`.
    """
    copies = dict(_find_copies(checkpoint))
    if not copies:
        raise _explain_no_copies(checkpoint)
    in_role = [name for name in copies if role and name.rpartition(".")[2] == role]
    name = chosen or min(in_role or copies, key=lambda name: _rank(name, copies[name].source))
    listed = ", ".join(map(quoted, copies))
    if name not in copies:
        raise RefusalError(
            f"it has no copy named {quoted(name)}", f"--weights must be one of {listed}."
        )
    note = f"It has {len(copies)} copies of the weights: {listed}. This is {quoted(name)}"
    note += "." if chosen else ", and --weights takes another."

    holder, prefix, source = copies[name]
    other_prefixes = (copy.prefix for copy in copies.values() if copy.holder is holder)
    nested = tuple(other for other in other_prefixes if len(other) > len(prefix))
    file_keys = {
        plain.removeprefix(prefix): key
        for key, plain in _tensor_keys(holder).items()
        if plain.startswith(prefix) and not plain.startswith(nested)
    }
    tensors = {own: _as_tensor(holder[key], key) for own, key in file_keys.items()}
    wanted = (own for own in tensors if not (heads_only and is_of_backbone(own)))
    our_names = source.rename_keys(own for own in wanted if not _NOT_WEIGHTS.search(own))
    weights = Weights(tensors, file_keys).renamed(our_names)
    return StateDict(source, tensors, weights, note if len(copies) > 1 else "")


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _find_copies(checkpoint: Any) -> Iterator[tuple[str, _StateDictCandidate]]:
    for path, holder in nested_dicts(checkpoint):
        for plain in _tensor_keys(holder).values():
            for source, marker in _MARKERS:
                if plain.endswith(marker):
                    prefix = plain.removesuffix(marker)
                    name = f"{path}{prefix}".rstrip(".") or "."
                    yield name, _StateDictCandidate(holder, prefix, source)


def _rank(name: str, source: Source) -> tuple[bool, bool]:
    """Lowest for the copy that its source would predict with: a moving average, if there is one."""
    if name.startswith(source.training_only_copies):
        return True, True
    return not _EMA_NAME.search(name), name.partition(".")[0] not in ("", "model", "state_dict")


def _tensor_keys(holder: Mapping[Any, Any]) -> dict[str, str]:
    """The keys of a dictionary's tensors, each with its form without wrappers."""
    return {
        key: without_wrappers(key)
        for key, value in holder.items()
        if isinstance(key, str) and isinstance(value, Tensor | np.ndarray)
    }


def _as_tensor(value: Tensor | np.ndarray[Any, Any], key: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if value.dtype.kind not in "fiub":
        raise ModelError(f"{quoted(key)} does not hold numbers")
    return torch.from_numpy(value.astype(np.float32))


def _explain_no_copies(checkpoint: Any) -> ModelError:
    holders = [holder for _, holder in nested_dicts(checkpoint)]
    is_whole_module = any("_modules" in holder for holder in holders)
    keys = [] if is_whole_module else [key for holder in holders for key in _tensor_keys(holder)]
    if cause := identify_unsupported_model(keys):
        return UnsupportedModelError(f"it is {cause}")
    return (UnsupportedModelError if keys else NoWeightsError)(
        "it is not a Faster R-CNN or a RetinaNet from torchvision, Detectron2 or MMDetection: "
        "it has none of their region proposal networks or RetinaNet heads"
    )
