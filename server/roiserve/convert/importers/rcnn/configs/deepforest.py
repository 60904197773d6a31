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
    if file:  # it loads such a model onto a backbone that was built without COCO's weights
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
    match checkpoint:
        case {"hyper_parameters": {"config": Mapping() as config}, "label_dict": label_dict}:
            return {**config, "label_dict": label_dict} if _MARKER in config else None
    return None
