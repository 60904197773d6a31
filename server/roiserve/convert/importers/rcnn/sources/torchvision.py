"""torchvision's checkpoints, which hold weights and no settings."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from roiserve.convert.importers.labels import Labels, StoredNames, choose_labels_by_number
from roiserve.convert.importers.rcnn.configs import deepforest
from roiserve.convert.importers.rcnn.description import FIRST_LATERAL, TRUNK, Weights
from roiserve.convert.importers.rcnn.refusals import RefusalError
from roiserve.convert.importers.rcnn.settings import ImportSettings, octave_sizes
from roiserve.convert.importers.rcnn.sources.base import (
    BEFORE_PARAM,
    BOX_HEADS,
    KEYPOINT_HEAD,
    MASK_HEADS,
    KeyMapping,
    Source,
    renumber_from,
    renumber_list,
)
from roiserve.models.backbones.registry import TRUNKS
from roiserve.models.backbones.resnet import infer_groups

FEATURES = r"^backbone(\.body|\.backbone)?(\.features)?(?=\.\d)"
"""How the keys of a classifier's `features` start, as the backbone or inside a user's wrapper."""
_KEY_MAPPING: KeyMapping = {
    # A convolution and its normalisation are entries 0 and 1 of a `Sequential`.
    rf"(downsample|(?:_blocks|conv|box_head|mask_head)\.\d+)\.0{BEFORE_PARAM}": r"\1.plain",
    rf"(downsample|(?:_blocks|conv|box_head|mask_head)\.\d+)\.1{BEFORE_PARAM}": r"\1.plain.norm",
    rf"(_head\.conv)\.(\d+){BEFORE_PARAM}": lambda match: (  # an older spelling, which counts ReLUs
        f"{match[1]}.{int(match[2]) // 2}"
    ),
    r"^roi_heads\.box_head\.(\d+)\.plain": rf"{BOX_HEADS}.0.convolutions.\1",
    r"\.plain": "",
    r"\.bn(\d)": r".conv\1.norm",
    FEATURES: "backbone.body",
    r"^backbone\.body": "backbone.trunk",
    r"^backbone\.fpn\.inner_blocks": "backbone.neck.lateral",
    r"^backbone\.fpn\.layer_blocks": "backbone.neck.output",
    r"^backbone\.fpn\.extra_blocks\.p(\d)": renumber_from(6, "backbone.neck.extra.{}"),
    r"^head\.classification_head\.conv": "head.class_tower",
    r"^head\.classification_head\.cls_logits": "head.logits",
    r"^head\.regression_head\.conv": "head.box_tower",
    r"^head\.regression_head\.bbox_reg": "head.deltas",
    rf"^rpn\.head\.conv{BEFORE_PARAM}": "proposals.hidden.0",  # an older spelling
    r"^rpn\.head\.conv": "proposals.hidden",
    r"^rpn\.head\.cls_logits": "proposals.objectness",
    r"^rpn\.head\.bbox_pred": "proposals.deltas",
    r"^roi_heads\.box_head\.fc(\d)": renumber_from(6, BOX_HEADS + ".0.hidden.{}"),
    r"^roi_heads\.box_predictor\.cls_score": f"{BOX_HEADS}.0.logits",
    r"^roi_heads\.box_predictor\.bbox_pred": f"{BOX_HEADS}.0.deltas",
    r"^roi_heads\.mask_head\.mask_fcn(\d+)": renumber_from(1, MASK_HEADS + ".0.convolutions.{}"),
    r"^roi_heads\.mask_head(?=\.\d)": f"{MASK_HEADS}.0.convolutions",
    r"^roi_heads\.mask_predictor\.conv5_mask": f"{MASK_HEADS}.0.upsample",
    r"^roi_heads\.mask_predictor\.mask_fcn_logits": f"{MASK_HEADS}.0.logits",
    r"^roi_heads\.keypoint_head\.(\d*[02468])\b": lambda match: (
        f"{KEYPOINT_HEAD}.convolutions.{int(match[1]) // 2}"
    ),
    r"^roi_heads\.keypoint_predictor\.kps_score_lowres": f"{KEYPOINT_HEAD}.upsample",
}
_NUMBERED_LINEAR = rf"roi_heads\.box_head\.(\d+){BEFORE_PARAM}"
_POOLERS = ("roi_head", "mask_head", "keypoint_head")
_RETINANET_DEFAULTS = {
    "proposals.anchor_sizes": [[int(size) for size in level] for level in octave_sizes()],
    "thresholds.max_boxes": 300,
}


class Torchvision(Source):
    origin, title = "torchvision", "torchvision"
    has_config_files = False
    marker_keys = ("rpn.head.cls_logits.weight", "head.classification_head.cls_logits.weight")
    key_mapping = _KEY_MAPPING

    def rename_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """In a convolutional box head, the linear layers count on from the convolutions."""
        return renumber_list(
            super().rename_keys(keys), _NUMBERED_LINEAR, BOX_HEADS + ".0.hidden.{}"
        )

    def find_config(self, checkpoint_path: Path) -> Path | None:
        return deepforest.find_config(checkpoint_path)

    def read_config(self, checkpoint: Any, file: Path | None, settings: ImportSettings) -> bool:
        if settings.peek("backbone.stride_in_1x1"):
            raise RefusalError(
                "it is torchvision's, which has no Caffe style", "Leave that flag out."
            )
        if file and file.suffix.lower() != ".json":
            raise RefusalError(
                "it is torchvision's, which has no configuration file", "Use the flags."
            )
        return deepforest.read_config(checkpoint, file, settings)

    def choose_labels(
        self, weights: Weights, given: Sequence[str] | None, stored: StoredNames
    ) -> Labels:
        if weights.is_retinanet:
            return choose_labels_by_number(weights.class_count, given, stored)
        return super().choose_labels(weights, given, stored)

    def add_defaults(
        self, weights: Weights, state_dict: dict[str, Tensor], settings: ImportSettings
    ) -> Weights:
        settings.guess({f"{head}.sampling_ratio": 2 for head in _POOLERS})
        if weights.is_retinanet:
            settings.guess(_RETINANET_DEFAULTS)
        elif TRUNKS["mobilenet_v3_large"].recognise(weights.shapes_in(TRUNK)):
            settings.guess({"proposals.min_score": 0.05})
            settings.hints.append(
                "The 320 model needs --short-side 320 --long-side 640 --proposals 150."
            )
        settings.guess({"proposals.pre_nms_top_n": 1000})  # with or without a pyramid
        if _is_like_v1_coco_weights(weights, state_dict):
            settings.guess({"epsilon": 0.0})
        return weights

    def model_zoo_class_names(
        self, path: Path, checkpoint: Any, classes: int
    ) -> Sequence[str] | None:
        """The name of each file that torchvision publishes ends with the start of its SHA-256."""
        from torchvision.models import detection, get_model_weights, list_models

        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        for name in list_models(detection):
            for weights in get_model_weights(name):
                if weights.url.endswith(f"-{digest[:8]}.pth"):
                    return list(weights.meta["categories"][1:])
        return None


def _is_like_v1_coco_weights(weights: Weights, state_dict: dict[str, Tensor]) -> bool:
    """Those run with an epsilon of 0, and so does whatever is tuned from them.

    They have a ResNet-50 whose norms count no batches, and no norms in their pyramid.
    """
    resnet_50, shapes = TRUNKS["resnet50"], weights.shapes_in(TRUNK)
    variances = [value for name, value in weights.tensors.items() if name.endswith("running_var")]
    return (
        resnet_50.recognise(shapes)
        and infer_groups(shapes) == {"groups": 1, "width_per_group": 64}
        and "conv1.norm.running_var" in shapes
        and not any(key.endswith("num_batches_tracked") for key in state_dict)
        and not weights.has_norm(FIRST_LATERAL)
        and all((variance > 0).all() for variance in variances)  # or 0 would give infinity
    )
