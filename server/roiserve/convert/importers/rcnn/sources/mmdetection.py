"""MMDetection's checkpoints, which usually hold their own configuration."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from roiserve.convert.importers.rcnn.configs.loader import load_config, parse_stored_config
from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.description import Weights
from roiserve.convert.importers.rcnn.settings import DELTA_WEIGHTS, ImportSettings
from roiserve.convert.importers.rcnn.sources.base import (
    BEFORE_PARAM,
    BOX_HEADS,
    MASK_HEADS,
    KeyMapping,
    Source,
)
from roiserve.convert.importers.rcnn.sources.metadata import find_text, find_value
from roiserve.core.errors import ModelError

_KEY_MAPPING: KeyMapping = {
    rf"\.(conv|downsample\.0){BEFORE_PARAM}": lambda match: (
        "" if match[1] == "conv" else ".downsample"
    ),
    rf"\.downsample\.1{BEFORE_PARAM}": ".downsample.norm",
    rf"\.[bg]n{BEFORE_PARAM}": ".norm",
    r"\.[bg]n(\d)": r".conv\1.norm",
    r"^backbone": "backbone.trunk",
    r"^neck\.lateral_convs": "backbone.neck.lateral",
    r"^neck\.fpn_convs": "backbone.neck.output",
    r"^rpn_head\.rpn_conv(?=\.\d)": "proposals.hidden",
    r"^rpn_head\.rpn_conv": "proposals.hidden.0",
    r"^rpn_head\.rpn_cls": "proposals.objectness",
    r"^rpn_head\.rpn_reg": "proposals.deltas",
    r"^roi_head\.bbox_head(?=\.\d)": BOX_HEADS,
    r"^roi_head\.bbox_head": f"{BOX_HEADS}.0",
    r"^roi_head\.mask_head(?=\.\d)": MASK_HEADS,
    r"^roi_head\.mask_head": f"{MASK_HEADS}.0",
    r"\.(shared_)?convs": ".convolutions",
    r"\.shared_fcs": ".hidden",
    r"\.(fc_cls|conv_logits)": ".logits",
    r"\.fc_reg": ".deltas",
}
_LATER_DELTA_WEIGHTS = (DELTA_WEIGHTS[1], (1 / 0.033, 1 / 0.033, 1 / 0.067, 1 / 0.067))


class MMDetection(Source):
    origin, title = "mmdetection", "MMDetection"
    marker_key = "rpn_head.rpn_cls.weight"
    key_mapping = _KEY_MAPPING
    training_only_copies = ("ema_state_dict",)  # it swaps the average in as it saves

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
        is_caffe_style = settings.use("backbone.stride_in_1x1", False)
        settings.guess({"bgr": is_caffe_style})
        if is_caffe_style:
            settings.guess({"preprocessing.std": (1, 1, 1)})
        later_stages = weights.count(BOX_HEADS) - 1
        settings.guess({"roi_head.later_delta_weights": _LATER_DELTA_WEIGHTS[:later_stages]})
        return weights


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
    except ModelError as error:
        raise ModelError(
            f"the configuration that is stored in it cannot be used: {str(error).rstrip('.')}. A "
            f"configuration file, named after the checkpoint, takes the stored one's place. For a "
            f"model from MMDetection's zoo, that is its file in the `configs` folder."
        ) from None
    return True
