"""The settings that DeepForest keeps with a torchvision RetinaNet.

They are in its trainer's checkpoint, or in the `config.json` beside a model from its hub.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roiserve.convert.importers.rcnn.configs.node import ConfigNode, UnsupportedSettingError
from roiserve.convert.importers.rcnn.refusals import RefusalError
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import ModelError
from roiserve.system.parsers import parse_json, read_bounded

_MARKER = "nms_thresh"
_SETTINGS = {
    "nms_thresh": ("thresholds.iou_threshold", float),
    "score_thresh": ("thresholds.min_score", float),
    "detections_per_img": ("thresholds.max_boxes", int),
    "topk_candidates": ("proposals.pre_nms_top_n", int),
    "min_size": ("preprocessing.short_side", int),
    "max_size": ("preprocessing.long_side", int),
}
_USUAL_THRESHOLDS = {"thresholds.iou_threshold": 0.05, "thresholds.min_score": 0.1}


def find_config(checkpoint_path: Path) -> Path | None:
    """Other programs write a `config.json` too, so only one with DeepForest's keys counts."""
    path = checkpoint_path.with_name("config.json")
    try:
        _load(path)
    except ModelError:
        return None
    return path


def read_config(checkpoint: Any, file: Path | None, settings: ImportSettings) -> bool:
    """Reads `file`, or else the checkpoint's own settings. Returns whether there were any."""
    values = _load(file) if file else _stored_config(checkpoint)
    if values is None:
        return False
    config = ConfigNode(values)
    for key, (ours, kind) in _SETTINGS.items():
        if key in config:
            settings.read({ours: config.get(key, 0, kind)})
    settings.guess(_USUAL_THRESHOLDS)
    if file or "from_hub" in config:  # then it builds the backbone without COCO's weights
        settings.read({"epsilon": 1e-5})
    if "label_dict" in config:
        numbers: dict[str, int] = config.get("label_dict", {}, dict[str, int])
        if sorted(numbers.values()) != list(range(len(numbers))):
            raise UnsupportedSettingError("label_dict", numbers, "a gap in the classes' numbers")
        settings.class_names["from its label_dict"] = sorted(numbers, key=numbers.__getitem__)
    return True


def _load(path: Path) -> Mapping[str, Any]:
    try:
        values = parse_json(read_bounded(path))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not (isinstance(values, dict) and {_MARKER, "label_dict"} <= values.keys()):
        raise RefusalError(
            "it is torchvision's, and that file is not DeepForest's", "Use the flags."
        )
    return values


def _stored_config(checkpoint: Any) -> Mapping[str, Any] | None:
    """Version 1 stores only its labels, and later ones a configuration too."""
    hyperparameters = _lookup(checkpoint, "hyper_parameters")
    label_dict = _lookup(checkpoint, "label_dict") or _lookup(hyperparameters, "label_dict")
    config = _lookup(hyperparameters, "config")
    is_version_1 = isinstance(hyperparameters, Mapping) and "config_file" in hyperparameters
    if not isinstance(label_dict, Mapping) or not (is_version_1 or _lookup(config, _MARKER)):
        return None
    values = {key: _lookup(config, key) for key in _SETTINGS}
    if (score := _lookup(config, "retinanet", "score_thresh")) is not None:
        values["score_thresh"] = score
    labels = {name: _lookup(label_dict, name) for name in label_dict}
    return values | {"label_dict": labels, "from_hub": _lookup(config, "model", "name")}


def _lookup(node: Any, *keys: str) -> Any:
    """The value under these keys, or None. Version 2.0 stores OmegaConf's nodes, which wrap it."""
    for key in keys:
        node = _unwrapped(node)
        node = node.get(key) if isinstance(node, Mapping) else None
    return _unwrapped(node)


def _unwrapped(node: Any) -> Any:
    return node.get("_content", node.get("_val", node)) if isinstance(node, Mapping) else node
