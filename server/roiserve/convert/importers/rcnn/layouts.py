"""Finds the weights in a checkpoint, and tells whose they are."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from roiserve.convert.importers.rcnn.renaming import our_names
from roiserve.convert.importers.rcnn.unsupported import other_model
from roiserve.core.errors import ModelError, quoted
from roiserve.spec import Origin

_MARKS: dict[str, Origin] = {  # a key that only this framework has
    "rpn.head.cls_logits.weight": "torchvision",
    "proposal_generator.rpn_head.objectness_logits.weight": "detectron2",
    "rpn_head.rpn_cls.weight": "mmdetection",
}
# What `torch.compile`, `DataParallel` and their like put into keys, wherever they wrap a module.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_(checkpoint|fsdp)_wrapped_module)\.")
_NOT_WEIGHTS = re.compile(
    r"num_batches_tracked|cell_anchors|^(pixel_|data_preprocessor\.|ema_|n_averaged$)"
)
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|teacher|averaged", re.IGNORECASE)


class NoWeightsError(ModelError):
    """A checkpoint holds no state dict at all."""


class _Copy(NamedTuple):
    """One set of a detector's weights: the keys of `holder` that start with `prefix`."""

    holder: Mapping[str, Any]
    prefix: str
    origin: Origin


@dataclass(frozen=True)
class Layout:
    """One detector's tensors, as they were found in a checkpoint."""

    origin: Origin
    state_dict: dict[str, Tensor]
    """Under the framework's own names, with no prefix or wrapper."""
    weights: dict[str, Tensor]
    """Under our names. Their values are still the framework's."""
    keys: dict[str, str]
    """The key in the file for each of our names."""
    choice: str = ""
    """If the file has several copies of the weights, a sentence on which one this is."""

    def key(self, name: str) -> str:
        """The file's key for one of our names, ready for a message."""
        return quoted(self.keys[name])

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        """A tensor's shape. Raises `KeyError` if it is missing."""
        shape = tuple(self.weights[name].shape)
        if len(shape) != rank or not all(shape):
            raise ModelError(
                f"{self.key(name)} has the shape {list(shape)}, but should have {rank} dimensions, "
                f"none of them empty"
            )
        return shape

    def count(self, prefix: str) -> int:
        """The length of a numbered list of layers."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d{{1,2}})\.")
        numbers = (int(match[1]) for name in self.weights if (match := pattern.match(name)))
        return max(numbers, default=-1) + 1

    def has_group_norm(self, layer: str) -> bool:
        """Whether a layer has GroupNorm, which unlike batch normalisation stores no statistics."""
        parts = (f"{layer}.norm.{part}" for part in ("weight", "running_mean", "running_var"))
        return [part in self.weights for part in parts] == [True, False, False]


def recognise(checkpoint: Any, wanted_copy: str | None = None, role: str | None = None) -> Layout:
    """`role` is the last word in the name of the copy that a configuration predicts with."""
    copies = dict(_copies(checkpoint))
    if not copies:
        raise _why_none(checkpoint)
    in_role = [name for name in copies if name.rpartition(".")[2] == role]
    name = wanted_copy or min(in_role or copies, key=lambda name: _rank(name, copies[name].origin))
    listed = ", ".join(map(quoted, copies))
    if name not in copies:
        raise ModelError(f"--weights must be one of {listed}")
    choice = f"It has {len(copies)} copies of the weights: {listed}. This is {quoted(name)}"
    choice += "." if wanted_copy else ", and --weights takes another."

    holder, prefix, origin = copies[name]
    others = (one.prefix for one in copies.values() if one.holder is holder)
    nested = tuple(other for other in others if len(other) > len(prefix))
    in_file = {
        plain.removeprefix(prefix): key
        for key, plain in _tensor_keys(holder).items()
        if plain.startswith(prefix) and not plain.startswith(nested)
    }
    state_dict = {own: _as_tensor(holder[key], key) for own, key in in_file.items()}
    names = our_names((own for own in in_file if not _NOT_WEIGHTS.search(own)), origin)
    keys: dict[str, str] = {}
    for own, ours in names.items():
        if keys.setdefault(ours, in_file[own]) != in_file[own]:
            raise ModelError(f"{quoted(keys[ours])} and {quoted(in_file[own])} name the same layer")
    weights = {ours: state_dict[own] for own, ours in names.items()}
    return Layout(origin, state_dict, weights, keys, choice if len(copies) > 1 else "")


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def find_beside(checkpoint: Any, fits: Callable[[Any], bool], *keys: str) -> Any:
    """The first fitting value that a checkpoint has under one of these keys, or None."""
    values = (mapping.get(key) for _, mapping in mappings_in(checkpoint) for key in keys)
    return next(filter(fits, values), None)


def mappings_in(value: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Each dictionary in a checkpoint, outermost first, with the keys that lead to it."""
    if isinstance(value, Mapping) and depth:
        yield path, value
        for key, inner in value.items():
            yield from mappings_in(inner, f"{path}{key}.", depth - 1)


def _copies(checkpoint: Any) -> Iterator[tuple[str, _Copy]]:
    for path, holder in mappings_in(checkpoint):
        for plain in _tensor_keys(holder).values():
            for mark, origin in _MARKS.items():
                if plain.endswith(mark):
                    prefix = plain.removesuffix(mark)
                    yield f"{path}{prefix}".rstrip(".") or ".", _Copy(holder, prefix, origin)


def _rank(name: str, origin: Origin) -> tuple[bool, bool]:
    """Lowest for the copy that its source would predict with.

    That is a moving average, if there is one. But MMDetection swaps the two as it saves them.
    """
    is_average = bool(_AVERAGED.search(name))
    if origin == "mmdetection" and name.startswith("ema_state_dict"):
        return True, True
    return not is_average, name.partition(".")[0] not in ("", "model", "state_dict")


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


def _why_none(checkpoint: Any) -> ModelError:
    holders = [holder for _, holder in mappings_in(checkpoint)]
    is_whole_module = any("_modules" in holder for holder in holders)
    keys = [] if is_whole_module else [key for holder in holders for key in _tensor_keys(holder)]
    if cause := other_model(keys):
        return ModelError(f"it is {cause}")
    return (ModelError if keys else NoWeightsError)(
        "it is not a Faster R-CNN from torchvision, Detectron2 or MMDetection: "
        "it has none of their region proposal networks"
    )
