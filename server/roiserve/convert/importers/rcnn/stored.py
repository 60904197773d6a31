"""What a checkpoint records beside its weights."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from roiserve.convert.importers.rcnn.configs.files import load_stored
from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.infer_spec import class_count
from roiserve.convert.importers.rcnn.layouts import Layout, find_beside, mappings_in
from roiserve.convert.importers.rcnn.settings import Settings
from roiserve.core.errors import ModelError, quoted
from roiserve.spec.coco import COCO_NAMES

_HYPERPARAMETERS = re.compile(r"hyper_?param|hparams|args|config|cfg|opts?\b", re.IGNORECASE)
_MAY_MATTER = re.compile(
    r"anchor|aspect|(min|max|img|image|input)_?size|mean|std|thresh|nms|top_n|detections",
    re.IGNORECASE,
)
_MAX_TO_SHOW = 12


def stored_labels(checkpoint: Any) -> list[str] | None:
    def is_names(value: Any) -> bool:
        is_list = isinstance(value, list | tuple) and len(value) > 0
        return is_list and all(isinstance(name, str) for name in value)

    keys = ("CLASSES", "classes", "class_names", "labels", "categories")
    names = find_beside(checkpoint, is_names, *keys)
    return list(names) if names else None


def published_names(path: Path, checkpoint: Any, layout: Layout) -> Sequence[str] | None:
    """COCO's names, if the file shows that it is one of its framework's own COCO models."""
    if layout.origin == "torchvision":
        return _torchvisions_names(path)
    # That zoo's other data sets have other numbers of classes.
    author = find_beside(checkpoint, lambda value: isinstance(value, str), "__author__")
    is_coco = author == "Detectron2 Model Zoo" and class_count(layout) == len(COCO_NAMES)
    return COCO_NAMES if is_coco else None


def _torchvisions_names(path: Path) -> Sequence[str] | None:
    """The name of each file that torchvision publishes ends with the start of its SHA-256."""
    from torchvision.models import detection, get_model_weights, list_models

    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    for name in list_models(detection):
        for weights in get_model_weights(name):
            if weights.url.endswith(f"-{digest[:8]}.pth"):
                return list(weights.meta["categories"][1:])
    return None


def read_version(checkpoint: Any, settings: Settings) -> None:
    """Reads which MMDetection wrote the checkpoint."""
    text = find_beside(checkpoint, lambda value: isinstance(value, str), "mmdet_version")
    if match := re.match(r"(\d{1,3})\.(\d{1,3})", text or ""):
        settings.read({"mmdet_version": (int(match[1]), int(match[2]))})


def read_stored_config(checkpoint: Any, settings: Settings) -> bool:
    """Reads the configuration that MMDetection stores. Returns whether there was one."""
    keys = ("cfg", "config")
    config = find_beside(checkpoint, lambda value: isinstance(value, str), *keys)
    if not config:  # some scripts store the object in place of its text
        meta = find_beside(checkpoint, lambda value: isinstance(value, Mapping), "meta") or {}
        config = next((meta[key] for key in keys if isinstance(meta.get(key), Mapping)), None)
    if config is None:
        return False
    try:
        read_mmdetection(load_stored(config) if isinstance(config, str) else config, settings)
    except ModelError as error:
        raise ModelError(
            f"the configuration that is stored in it cannot be used: {str(error).rstrip('.')}. A "
            f"configuration file, named after the checkpoint, takes the stored one's place. For a "
            f"model from MMDetection's zoo, that is its file in the `configs` folder."
        ) from None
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
