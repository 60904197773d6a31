"""What a checkpoint records beside its weights."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from roiserve.convert.importers.rcnn.configs.files import load_stored
from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.layouts import Layout, find_beside, mappings_in
from roiserve.convert.importers.rcnn.settings import Settings
from roiserve.core.errors import ModelError, quoted

_HYPERPARAMETERS = re.compile(r"hyper_?param|hparams|args|config|cfg|opts?\b", re.IGNORECASE)
_MAY_MATTER = re.compile(
    r"anchor|aspect|(min|max|img|image|input)_?size|mean|std|thresh|nms|top_n|detections",
    re.IGNORECASE,
)
_MAX_TO_SHOW = 12


def stored_labels(checkpoint: Any) -> list[str] | None:
    def is_names(value: Any) -> bool:
        return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)

    keys = ("CLASSES", "classes", "class_names", "labels", "categories")
    names = find_beside(checkpoint, is_names, *keys)
    return list(names) if names else None


def read_stored_config(checkpoint: Any, settings: Settings) -> bool:
    """Reads the text that MMDetection stores. Returns whether there was any that could be read."""
    text = find_beside(checkpoint, lambda value: isinstance(value, str), "cfg", "config")
    if not text:
        return False
    try:
        values = load_stored(text)
    except ModelError as error:
        settings.warnings.append(f"its stored configuration was not read: {error}")
        return False
    read_mmdetection(values, settings)
    return True


def read_buffers(layout: Layout, settings: Settings) -> None:
    """Reads the mean and the anchors that older Detectron2 checkpoints have."""
    stated = (settings.peek("bgr"), settings.peek("backbone.stride_in_1x1"), True)
    is_bgr = next(one for one in stated if one is not None)
    for name in ("mean", "std"):
        if (buffer := layout.state_dict.get(f"pixel_{name}")) is not None and buffer.numel():
            values = buffer.flatten().tolist()
            settings.read({name: values[::-1] if is_bgr else values}, "preprocessing")

    keys = sorted(key for key in layout.state_dict if "cell_anchors" in key)
    levels = [layout.state_dict[key].double() for key in keys]
    for key, level in zip(keys, levels, strict=True):
        if level.shape[1:] != (4,) or not len(level):
            raise ModelError(f"{key!r} has the shape {list(level.shape)}, but should hold boxes")
    if sides := [level[:, 2:] - level[:, :2] for level in levels]:
        ratios = [_distinct(one[:, 1] / one[:, 0]) for one in sides]
        sizes = [_distinct(one.prod(1).sqrt()) for one in sides]
        settings.read({"anchor_sizes": sizes, "anchor_ratios": ratios}, "proposals")


def _distinct(values: Tensor) -> list[float]:
    return list(dict.fromkeys(float(f"{value:.5g}") for value in values.tolist()))


def point_out_hyperparameters(checkpoint: Any, settings: Settings) -> None:
    """Warns of a training script's own settings, whose meaning only its author knows."""

    def shown(value: Any) -> str:
        return "an object" if isinstance(value, Mapping) else f"{value!a:.100}"

    found = [
        f"{quoted(path + key)} is {shown(value)}"
        for path, mapping in mappings_in(checkpoint)
        if _HYPERPARAMETERS.search(path)
        for key, value in mapping.items()
        if isinstance(key, str) and _MAY_MATTER.search(key) and not isinstance(value, Tensor)
    ]
    if found:
        settings.warnings.append(
            "the checkpoint has hyperparameters of its own, which are not used. Pass any that "
            "differ from the settings above as flags: " + "; ".join(found[:_MAX_TO_SHOW])
        )
