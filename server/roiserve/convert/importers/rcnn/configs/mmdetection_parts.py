"""What the parts of an MMDetection configuration have in common."""

import re
from typing import Any

from pydantic import PositiveFloat

from roiserve.convert.importers.rcnn.configs.node import (
    CodePlaceholder,
    ConfigNode,
    UnsupportedSettingError,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.spec.rcnn import DeltaWeights

INJECTED_KEYS = ("train_cfg", "test_cfg")
"""Building a model overwrites these, in each of its heads, with the model's own."""
# The user's words for a kind of part that we lack, by a piece of its class's name.
_CAUSES = {
    "Legacy": "MMDetection 1's box arithmetic",
    "ConvWS": "weight standardisation",
    "ConvAWS": "weight standardisation",
    "FastRCNN": "Fast R-CNN, whose proposals come from a file,",
    "HybridTask": "Hybrid Task Cascade",
    "Panoptic": "panoptic segmentation",
}
_BATCH_NORMS = (
    *("BN", "BN2d", "SyncBN", "MMSyncBN", "FrozenBN"),
    *("BatchNorm2d", "SyncBatchNorm", "FrozenBatchNorm2d"),
)
_GROUP_NORMS = ("GN", "GroupNorm")
_PLAIN_CONVOLUTIONS = ("Conv2d", "Conv")


def class_name(node: ConfigNode, default: str = "") -> Any:
    """A part's class without its module. A file may give the class itself, in place of a name."""
    named = node.raw("type", default)
    if isinstance(named, CodePlaceholder) and re.fullmatch(r"[\w.]+", named.text):
        named = named.text
    return named.rpartition(".")[2] if isinstance(named, str) else named


def require_type(node: ConfigNode, *allowed: str, part: str = "") -> str:
    """A part's class, which must be one of `allowed`. The first is the default."""
    name = class_name(node, allowed[0])
    if name not in allowed:
        causes = (cause for piece, cause in _CAUSES.items() if piece in str(name))
        raise UnsupportedSettingError(
            node.name("type"), name, next(causes, part and f"this kind of {part}")
        )
    node.ignore("init_cfg", "pretrained", "_scope_")
    return str(name)


def read_head_convolutions(head: ConfigNode, section: str, settings: ImportSettings) -> None:
    """Reads a head's normalisation, and whether it standardises its convolutions' weights."""
    groups = read_norm(head, settings, convolutions=(*_PLAIN_CONVOLUTIONS, "ConvWS"))[1]
    kind = class_name(ConfigNode(head.raw("conv_cfg") or {}))
    settings.read({"norm_groups": groups, "standardised": kind == "ConvWS"}, section)
    if settings.peek(f"{section}.standardised") != (kind == "ConvWS"):
        cause = "weight standardisation in only some stages"
        raise UnsupportedSettingError(head.name("conv_cfg"), head.raw("conv_cfg"), cause)


def read_norm(
    node: ConfigNode,
    settings: ImportSettings,
    default: str = "no norm",
    convolutions: tuple[str, ...] = _PLAIN_CONVOLUTIONS,
) -> tuple[str, int]:
    """A part's kind of normalisation, and its groups. It also requires these convolutions."""
    require_type(conv := node.child("conv_cfg"), *convolutions, part="convolution")
    conv.require_all_read()
    if "norm_cfg" not in node:
        return default, 0
    norm = node.child("norm_cfg")
    name = require_type(norm, *_BATCH_NORMS, *_GROUP_NORMS, part="normalisation")
    norm.ignore("requires_grad", "momentum", "stats_mode")
    if name in _GROUP_NORMS:
        norm.require("eps", 1e-5)
        return "GroupNorm", norm.get("num_groups", 32)
    with overridable_by_flags(settings, "epsilon"):
        norm.require("eps", 1e-5)
    return "BatchNorm", 0


def read_delta_weights(head: ConfigNode, default_stds: DeltaWeights) -> tuple[float, ...]:
    coder = head.child("bbox_coder")
    require_type(coder, "DeltaXYWHBBoxCoder", part="box coder")
    coder.require("target_means", [0] * 4)
    coder.require("clip_border", True, cause="a box that is not clipped to its image")
    coder.require("add_ctr_clamp", False)
    coder.ignore("ctr_clamp", "use_box_type")
    default = (1, 1, 1, 1) if "bbox_coder" in head else default_stds
    return tuple(1 / std for std in coder.get("target_stds", default, DeltaWeights))


def read_nms(test: ConfigNode, *kinds: str) -> tuple[ConfigNode, dict[str, float]]:
    """A test configuration's `nms`, and any `iou_threshold` that it has."""
    nms = test.child("nms")
    require_type(nms, "nms", *kinds, part="suppression")
    nms.require("class_agnostic", False, cause="suppression across classes")
    nms.ignore("split_thr")
    key = nms.first_alias("iou_threshold", "iou_thr")
    return nms, {"iou_threshold": nms.get(key, 0.5)} if key in nms else {}


def read_thresholds(test: ConfigNode, settings: ImportSettings) -> None:
    """Reads how the final boxes are chosen."""
    nms, thresholds = read_nms(test, "soft_nms")
    if class_name(nms) == "soft_nms":
        thresholds.setdefault("iou_threshold", 0.3)
        is_linear = nms.require("method", "linear", "gaussian") == "linear"
        sigma = nms.get("sigma", 0.5, PositiveFloat)
        own = {"sigma": 0 if is_linear else sigma, "min_score": nms.get("min_score", 1e-3)}
        settings.read(own, "soft_nms")
    if "score_thr" in test:
        thresholds["min_score"] = test.get("score_thr", 0.05)
    if "max_per_img" in test:
        thresholds["max_boxes"] = test.get("max_per_img", 100)
    settings.read(thresholds, "thresholds")
