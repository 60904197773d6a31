"""What the parts of an MMDetection configuration have in common."""

import re
from typing import Any

from roiserve.convert.importers.rcnn.configs.node import (
    CodePlaceholder,
    ConfigNode,
    UnsupportedSettingError,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings

# The user's words for a kind of part that we lack, by a piece of its class's name.
_CAUSES = {
    "Legacy": "MMDetection 1's box arithmetic",
    "Deform": "deformable ROI pooling",
    "ConvWS": "weight standardisation",
    "ConvAWS": "weight standardisation",
    "soft_nms": "Soft-NMS",
    "Seesaw": "the Seesaw loss's way of scoring",
    "Normed": "a normalised classifier",
    "FastRCNN": "Fast R-CNN, whose proposals come from a file,",
    "RetinaNet": "RetinaNet",
    "HybridTask": "Hybrid Task Cascade",
    "Panoptic": "panoptic segmentation",
}
_BATCH_NORMS = (
    *("BN", "BN2d", "SyncBN", "MMSyncBN", "FrozenBN"),
    *("BatchNorm2d", "SyncBatchNorm", "FrozenBatchNorm2d"),
)
_GROUP_NORMS = ("GN", "GroupNorm")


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


def read_norm(
    node: ConfigNode, settings: ImportSettings, default: str = "no norm"
) -> tuple[str, int]:
    """A part's kind of normalisation, and its groups. It also requires plain convolutions."""
    require_type(conv := node.child("conv_cfg"), "Conv2d", "Conv", part="convolution")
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
