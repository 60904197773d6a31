"""MMDetection's checkpoints, which usually hold their own configuration."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from roiserve.convert.importers.rcnn.configs.loader import load_config, parse_stored_config
from roiserve.convert.importers.rcnn.configs.mmdetection import SMALLEST_SIDE, read_mmdetection
from roiserve.convert.importers.rcnn.description import NECK, Weights
from roiserve.convert.importers.rcnn.refusals import (
    RefusalError,
    UnsupportedBackboneError,
    as_refusal,
)
from roiserve.convert.importers.rcnn.settings import DELTA_WEIGHTS, ImportSettings
from roiserve.convert.importers.rcnn.sources.base import (
    BEFORE_PARAM,
    BOX_HEADS,
    MASK_HEADS,
    KeyMapping,
    Source,
)
from roiserve.convert.importers.rcnn.sources.metadata import find_text, find_value
from roiserve.convert.importers.rcnn.sources.mmdetection_heads import fold_head_settings
from roiserve.core.errors import ModelError

_KEY_MAPPING: KeyMapping = {
    rf"\.(conv|downsample\.0){BEFORE_PARAM}": lambda match: (
        "" if match[1] == "conv" else ".downsample"
    ),
    rf"\.downsample\.1{BEFORE_PARAM}": ".downsample.norm",
    rf"\.[bg]n{BEFORE_PARAM}": ".norm",
    r"\.[bg]n(\d)": r".conv\1.norm",
    r"\.conv2(\.conv)?_offset": ".conv2.offsets",
    r"^backbone": "backbone.trunk",
    r"^neck\.downsample_convs": "backbone.neck.downsample",
    r"^neck\.pafpn_convs": "backbone.neck.aggregate",
    r"^neck\.lateral_convs": "backbone.neck.lateral",
    r"^neck\.fpn_convs": "backbone.neck.output",
    r"^rpn_head\.rpn_conv(?=\.\d)": "proposals.hidden",
    r"^rpn_head\.rpn_conv": "proposals.hidden.0",
    r"^rpn_head\.rpn_cls": "proposals.objectness",
    r"^rpn_head\.rpn_reg": "proposals.deltas",
    r"^bbox_head\.cls_convs": "head.class_tower",
    r"^bbox_head\.reg_convs": "head.box_tower",
    r"^bbox_head\.retina_cls": "head.logits",
    r"^bbox_head\.retina_reg": "head.deltas",
    r"^roi_head\.shared_head\.layer4": f"{BOX_HEADS}.0.res5",
    r"^roi_head\.bbox_roi_extractor(?=\.\d)": BOX_HEADS,
    r"^roi_head\.bbox_roi_extractor": f"{BOX_HEADS}.0",
    r"(?<=stages\.\d)\.roi_layers\.(\d)\.offset_fc": r".pool.offsets.\1",
    r"(?<=stages\.\d)\.roi_layers\.(\d)\.mask_fc": r".pool.modulation.\1",
    r"^roi_head\.mask_iou_head": "mask_scoring.predictor",
    r"\.fc_mask_iou": ".ious",
    r"^roi_head\.bbox_head(?=\.\d)": BOX_HEADS,
    r"^roi_head\.bbox_head": f"{BOX_HEADS}.0",
    r"^roi_head\.mask_head(?=\.\d)": MASK_HEADS,
    r"^roi_head\.mask_head": f"{MASK_HEADS}.0",
    r"\.(shared_)?convs": ".convolutions",
    r"\.(shared_)?fcs": ".hidden",
    r"\.(fc_cls|conv_logits)": ".logits",
    r"\.fc_reg": ".deltas",
}
_LATERALS, _OUTPUT = f"{NECK}.lateral.", re.compile(rf"^{NECK}\.output\.(\d+)")
_LATER_DELTA_WEIGHTS = (DELTA_WEIGHTS[1], (1 / 0.033, 1 / 0.033, 1 / 0.067, 1 / 0.067))


class MMDetection(Source):
    origin, title = "mmdetection", "MMDetection"
    marker_keys = ("rpn_head.rpn_cls.weight", "bbox_head.retina_cls.weight")
    key_mapping = _KEY_MAPPING
    training_only_copies = ("ema_state_dict",)  # it swaps the average in as it saves

    def rename_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """A pyramid lists its extra levels' convolutions after those of its outputs."""
        names = super().rename_keys(keys)
        laterals = {name.split(".")[3] for name in names.values() if name.startswith(_LATERALS)}

        def output_or_extra(match: re.Match[str]) -> str:
            extra = int(match[1]) - len(laterals)
            return match[0] if extra < 0 else f"{NECK}.extra.{extra}"

        return {key: _OUTPUT.sub(output_or_extra, name) for key, name in names.items()}

    def read_config(self, checkpoint: Any, file: Path | None, settings: ImportSettings) -> bool:
        if match := re.match(r"(\d{1,3})\.(\d{1,3})", find_text(checkpoint, "mmdet_version") or ""):
            settings.read({"mmdet_version": (int(match[1]), int(match[2]))})
        if file is None:
            return _read_stored_config(checkpoint, settings)
        read_mmdetection(load_config(file), settings)
        return True

    def add_defaults(
        self, weights: Weights, state_dict: dict[str, Tensor], settings: ImportSettings
    ) -> Weights:
        is_built = not settings.exports_backbone
        is_caffe_style = is_built and settings.use("backbone.stride_in_1x1", False)
        settings.guess({"bgr": is_caffe_style})
        if is_caffe_style:
            settings.guess({"preprocessing.std": (1, 1, 1)})
        later_stages = weights.count(BOX_HEADS) - 1
        settings.guess({"roi_head.later_delta_weights": _LATER_DELTA_WEIGHTS[:later_stages]})
        settings.guess({"backbone.extra_levels.relu": False})
        if not weights.shapes_in(NECK):
            settings.guess({"backbone.dilated": True})
        if weights.is_retinanet:
            settings.guess({"proposals.min_side": SMALLEST_SIDE})
        if weights.shapes_in("mask_scoring") and not settings.use("mask_scoring", True):
            settings.warnings.append(
                "its mask scoring is left out, since MMDetection 2 does not apply it to the boxes"
            )
            weights = weights.without(lambda name: name.startswith("mask_scoring."))
        return fold_head_settings(weights, settings)


def _read_stored_config(checkpoint: Any, settings: ImportSettings) -> bool:
    """Returns whether the checkpoint has one."""
    keys = ("cfg", "config")
    config: Any = find_text(checkpoint, *keys)
    if not config:  # some scripts store the object in place of its text
        meta = find_value(checkpoint, lambda value: isinstance(value, Mapping), "meta") or {}
        config = next((meta[key] for key in keys if isinstance(meta.get(key), Mapping)), None)
    if config is None:
        return False
    try:
        read_mmdetection(
            parse_stored_config(config) if isinstance(config, str) else config, settings
        )
    except UnsupportedBackboneError:
        raise
    except ModelError as error:
        advice = f"{error.next_step} " if isinstance(error, RefusalError) else ""
        raise RefusalError(
            f"the configuration that is stored in it cannot be used: {as_refusal(error).reason}",
            f"{advice}A configuration file, named after the checkpoint, takes the stored one's "
            f"place. For a model from MMDetection's zoo, that is its file in the `configs` folder.",
        ) from None
    return True
