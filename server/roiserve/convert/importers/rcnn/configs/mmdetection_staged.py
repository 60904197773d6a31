"""A Swin or a ConvNeXt in an MMDetection configuration."""

import re
from typing import Any

from pydantic import PositiveFloat, conlist

from roiserve.convert.importers.rcnn.configs.mmdetection_parts import require_type
from roiserve.convert.importers.rcnn.configs.node import (
    MISSING,
    ConfigNode,
    UnsupportedSettingError,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.models.backbones.staged import PATCH_SIDE

_ByStage: Any = conlist(int, min_length=1, max_length=4)
_FOR_TRAINING = ("*drop*_rate", "frozen_stages", "with_cp")
_NOT_CAFFE_STYLE = {"backbone.stride_in_1x1": False}
_PYTORCHS_EPSILON = 1e-5


def _read_swin(swin: ConfigNode, settings: ImportSettings) -> int:
    for key in ("type", "_scope_"):  # its class has the same name and keys, but other windows
        if re.match("mmpretrain|mmcls", str(swin.raw(key))):
            raise UnsupportedSettingError(swin.name(key), swin.raw(key), "MMPreTrain's Swin")
    depths = swin.get("depths", [2, 2, 6, 2], _ByStage)
    stages = len(depths)
    swin.require("use_abs_pos_embed", False, cause="an absolute position embedding")
    swin.require("patch_size", PATCH_SIDE)
    swin.require("strides", [PATCH_SIDE, 2, 2, 2], [PATCH_SIDE, 2, 2, 2][:stages])
    _require_gelu(swin)
    own = {"epsilon": _read_epsilon(swin, _PYTORCHS_EPSILON)}
    if scale := swin.get("qk_scale", None, PositiveFloat | None):
        own["attention_scale"] = scale
    settings.read(own, "backbone.swin")
    settings.read(_NOT_CAFFE_STYLE)
    settings.expected |= {
        "trunk": ("swin", swin.name("type")),
        "depths": (depths, swin.name("depths")),
        "window": (swin.get("window_size", 7), swin.name("window_size")),
    }
    swin.ignore("in_channels", "embed_dims", "num_heads", "mlp_ratio", "qkv_bias", "patch_norm")
    swin.ignore("pretrain_img_size", "convert_weights", *_FOR_TRAINING)
    return stages


def _read_convnext(convnext: ConfigNode, settings: ImportSettings) -> int:
    for key in ("gap_before_final_norm", "out_indices"):
        if key not in convnext:  # their defaults are a classifier's
            raise UnsupportedSettingError(convnext.name(key), MISSING, "a classifier's ConvNeXt")
    convnext.require("gap_before_final_norm", False, cause="a classifier's ConvNeXt")
    convnext.require("use_grn", False, cause="ConvNeXt V2")
    convnext.require("stem_patch_size", PATCH_SIDE)
    _require_gelu(convnext)
    epsilon = _read_epsilon(convnext, 1e-6)
    # MMDetection 2 runs on MMClassification 0, which does not apply `norm_cfg` between stages.
    version = settings.peek("mmdet_version")
    between_stages = _PYTORCHS_EPSILON if version and version[0] == 2 else epsilon
    settings.read({"epsilon": epsilon, "downsample_epsilon": between_stages}, "backbone.convnext")
    settings.read(_NOT_CAFFE_STYLE)
    settings.expected["trunk"] = "convnext", convnext.name("type")
    convnext.ignore("in_channels", "linear_pw_conv", "layer_scale_init_value", *_FOR_TRAINING)
    if isinstance(convnext.raw("arch", "tiny"), str):
        return 4
    arch = convnext.child("arch")
    arch.ignore("channels")
    depths: list[int] = arch.get("depths", [], _ByStage)
    settings.expected["depths"] = depths, arch.name("depths")
    return len(depths)


def _require_gelu(backbone: ConfigNode) -> None:
    activation = backbone.child("act_cfg")
    require_type(activation, "GELU", part="activation")
    activation.require("approximate", "none")


def _read_epsilon(backbone: ConfigNode, without_norm_cfg: float) -> float:
    if "norm_cfg" not in backbone:
        return without_norm_cfg
    norm = backbone.child("norm_cfg")
    require_type(norm, "LN", "LN2d", "LayerNorm", "LayerNorm2d", part="normalisation")
    norm.ignore("requires_grad")
    return norm.get("eps", _PYTORCHS_EPSILON, PositiveFloat)


STAGED_READERS = {"SwinTransformer": _read_swin, "ConvNeXt": _read_convnext}
"""By the backbone's class. Each returns the number of its stages."""
