"""Says in the user's terms what a checkpoint is or has, when that is why it cannot be imported."""

import re
from collections.abc import Iterable

from roiserve.convert.importers.rcnn.description import Weights, is_of_backbone
from roiserve.convert.importers.rcnn.refusals import UnsupportedBackboneError, UnsupportedModelError
from roiserve.core.errors import quoted

_OTHER_MODELS = {
    r"ctrness|conv_centerness": "FCOS, or a one-stage detector like it",
    r"classification_head\.module_list|ssd": "SSD, a one-stage detector",
    r"query_embed|class_embed|query_position": "a DETR, which has no region proposals",
    r"model\.\d+\.(cv\d|m)\.": "one of Ultralytics' YOLOs (only Darknet's YOLOv3 is served)",
    r"^(res2_0_branch|conv1_w$)": "from Detectron 1, whose box arithmetic is not supported",
    r"^(RCNN_|extractor\.)": "from an older Faster R-CNN port with no feature pyramid",
    r"roi_heads?\.": "a two-stage model without the usual region proposal network",
    r"(^|\.)bbox_head\.": "a one-stage detector",
    r"(^|\.)(fc|classifier(\.\d)?|head)\.weight$": "an image classifier, and not a detector",
}
_OTHER_BACKBONES = {
    r"context_block|gen_attention|non_?local": "attention blocks in its backbone",
    r"upsample_modules": "CARAFE upsampling",
    r"weight_gamma": "weight standardisation",
}
_OTHER_LAYERS = {
    r"ctrness": "a centre-ness branch: it is FCOS, or a one-stage detector like it",
    r"semantic_head|sem_seg_head": "a head for semantic segmentation",
    r"^bbox_head\.(\d|fc|shared)": "MMDetection 1's layout, whose box arithmetic is not supported",
}


def identify_unsupported_model(keys: Iterable[str]) -> str | None:
    """What a state dict with no region proposal network of ours is, if that can be told."""
    return _first_match(_OTHER_MODELS, keys)


def reject_unsupported_layers(weights: Weights) -> None:
    """Raises `ModelError` if the keys show a known kind of layer that we do not run."""
    if cause := _first_match(_OTHER_LAYERS, weights.file_keys.values()):
        raise UnsupportedModelError(f"it has {cause}")
    in_backbone = (key for name, key in weights.file_keys.items() if is_of_backbone(name))
    if cause := _first_match(_OTHER_BACKBONES, in_backbone):
        raise UnsupportedBackboneError(f"it has {cause}")


def _first_match(causes: dict[str, str], keys: Iterable[str]) -> str | None:
    keys = list(keys)
    for pattern, cause in causes.items():
        if key := next(filter(re.compile(pattern).search, keys), None):
            return f"{cause} (see its key {quoted(key)})"
    return None
