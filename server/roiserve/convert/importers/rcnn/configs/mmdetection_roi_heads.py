"""The box heads and the mask head in an MMDetection configuration."""

from collections.abc import Sequence
from typing import Any

from pydantic import PositiveFloat

from roiserve.convert.importers.rcnn.configs.mmdetection_parts import (
    INJECTED_KEYS,
    class_name,
    read_delta_weights,
    read_head_convolutions,
    read_norm,
    read_thresholds,
    require_type,
)
from roiserve.convert.importers.rcnn.configs.node import (
    ConfigNode,
    UnsupportedSettingError,
    optional_head,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings

# The last three differ from the first only in training, or by a head that their weights show.
_ROI_HEADS = (
    *("StandardRoIHead", "CascadeRoIHead"),
    *("PISARoIHead", "DynamicRoIHead", "MaskScoringRoIHead"),
)
_BOX_HEADS = ("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead", "BBoxHead")
_DEFORMABLE_POOLING = ("DeformRoIPoolPack", "ModulatedDeformRoIPoolPack")
_CANONICAL_STRIDE = 16


def read_roi_heads(
    heads: ConfigNode, test: ConfigNode, strides: Sequence[int], settings: ImportSettings
) -> None:
    """`strides` are those of the maps, by the proposal network's anchors."""
    require_type(heads, *_ROI_HEADS, part="ROI head")
    pooling = _read_box_head(heads, strides, settings)
    read_thresholds(test, settings)
    with optional_head(settings, "masks"):
        _read_mask_head(heads, test, strides, pooling, settings)


def _read_box_head(
    heads: ConfigNode, strides: Sequence[int], settings: ImportSettings
) -> dict[str, Any]:
    """Returns the settings of its pooling."""
    has_res5, pooling = "shared_head" in heads, {}
    if has_res5:
        _read_res5(heads.child("shared_head"), settings)
    if "bbox_roi_extractor" in heads:
        key = heads.name("bbox_roi_extractor")
        pooling = _pooling(heads, "bbox_roi_extractor", strides, *_DEFORMABLE_POOLING)
        settings.read(pooling, "roi_head")
        settings.expected |= {
            "bins": (pooling["bins"], key),
            "deformable pooling": ("gamma" in pooling, key),
            "res5 head": (has_res5, heads.name("shared_head")),
        }
        if "gamma" in pooling:
            settings.read({"deformable_pooling_gamma": pooling["gamma"]})
    if "bbox_head" in heads:
        stages = heads.children("bbox_head")
        stages *= heads.get("num_stages", 1) if len(stages) == 1 else 1
        first, *later = (_read_stage(stage, has_res5, settings) for stage in stages)
        settings.read({"delta_weights": first, "later_delta_weights": later}, "roi_head")
        settings.read(
            _same_in_all_stages(heads, "bbox_head", list(map(_read_scoring, stages))), "roi_head"
        )
        settings.expected["stages"] = len(stages), heads.name("bbox_head")
    heads.ignore("num_stages", "stage_loss_weights", *INJECTED_KEYS)
    return pooling


def _read_res5(layer: ConfigNode, settings: ImportSettings) -> None:
    require_type(layer, "ResLayer", part="shared head")
    layer.require("stage", 3)
    layer.require("stride", 2)
    layer.require("dilation", 1)
    layer.require("dcn", None)
    style = layer.get("style", "pytorch")
    if (style == "caffe") != bool(settings.peek("backbone.stride_in_1x1")):
        raise UnsupportedSettingError(layer.name("style"), style, "a style unlike the backbone's")
    if (groups := read_norm(layer, settings)[1]) != settings.peek("backbone.norm_groups"):
        raise UnsupportedSettingError(
            layer.name("norm_cfg"), groups, "a norm unlike the backbone's"
        )
    layer.ignore("depth", "norm_eval", "with_cp")


def _read_stage(stage: ConfigNode, has_res5: bool, settings: ImportSettings) -> tuple[float, ...]:
    """Reads one box head, and returns its deltas' weights."""
    require_type(stage, *_BOX_HEADS, part="box head")
    require_type(stage.child("reg_predictor_cfg"), "Linear", part="box regressor")
    for key in ("num_cls_convs", "num_cls_fcs", "num_reg_convs", "num_reg_fcs"):
        stage.require(key, 0, cause="a box head with separate branches")
    if stage.get("with_avg_pool", False) != has_res5:
        raise UnsupportedSettingError(stage.name("with_avg_pool"), not has_res5)
    stage.require("with_cls", True)
    stage.require("with_reg", True)
    stage.require("predict_box_type", "hbox")
    read_head_convolutions(stage, "roi_head", settings)
    if "num_classes" in stage:
        settings.expected["classes"] = stage.get("num_classes", 80), stage.name("num_classes")
    stage.ignore("*_channels", "num_shared_*", "roi_feat_size", "reg_class_agnostic")
    stage.ignore("loss_bbox", "reg_decoded_bbox")
    return read_delta_weights(stage, (0.1, 0.1, 0.2, 0.2))


def _read_scoring(stage: ConfigNode) -> dict[str, Any]:
    """Only two losses score in their own way. With the others, it predicts by a softmax."""
    loss, own = stage.child("loss_cls"), {}
    if class_name(loss) == "SeesawLoss":
        own = {"scoring": "seesaw"}
    elif class_name(loss) == "CrossEntropyCustomLoss" and loss.get("use_sigmoid", False):
        own = {"scoring": "sigmoid"}
    elif class_name(loss) not in ("CrossEntropyLoss", "FocalLoss", ""):  # it may have its own way
        loss.require("use_sigmoid", False, cause="another loss with a sigmoid")
    loss.ignore("*")
    return own | _read_classifier(stage.child("cls_predictor_cfg"), "Linear", "NormedLinear")


def _read_classifier(classifier: ConfigNode, *kinds: str) -> dict[str, Any]:
    if not require_type(classifier, *kinds, part="classifier").startswith("Normed"):
        return {}
    classifier.require("power", 1)
    classifier.require("eps", 1e-6)
    classifier.require("bias", True)
    classifier.ignore("norm_over_kernel")  # the kernel is 1x1
    # The key is misspelt in MMDetection.
    return {"unit_features": True, "temperature": classifier.get("tempearture", 20, PositiveFloat)}


def _read_mask_head(
    heads: ConfigNode,
    test: ConfigNode,
    strides: Sequence[int],
    box_pooling: dict[str, Any],
    settings: ImportSettings,
) -> None:
    # These have nodes of their own, so that a key which is not read costs only the masks.
    keys = ("mask_head", "mask_roi_extractor", "mask_iou_head")
    masks = ConfigNode({key: heads.raw(key) for key in keys}, heads.path)
    threshold = test.get("mask_thr_binary", 0.5)
    if "mask_head" not in masks:
        if "bbox_roi_extractor" in heads:  # or the configuration is only a fragment
            settings.disabled_heads["masks"] = f"{heads.path} has no mask_head"
        return
    settings.expected["masks"] = True, masks.name("mask_head")
    if not 0 < threshold <= 1:
        raise UnsupportedSettingError(test.name("mask_thr_binary"), threshold, "a soft mask")
    classifiers = []
    for head in masks.children("mask_head"):
        require_type(head, "FCNMaskHead", part="mask head")
        classifier = head.child("predictor_cfg")
        classifiers.append(_read_classifier(classifier, "Conv", "Conv2d", "NormedConv2d"))
        head.require("upsample_cfg", {"type": "deconv", "scale_factor": 2})
        head.require("conv_kernel_size", 3)
        read_head_convolutions(head, "mask_head", settings)
        head.ignore("*_channels", "num_*", "roi_feat_size", "class_agnostic", "loss_mask")
    if "mask_iou_head" in masks:
        require_type(scoring := masks.child("mask_iou_head"), "MaskIoUHead", part="mask scoring")
        scoring.ignore("*_channels", "num_*", "roi_feat_size", "loss_iou")
    pooling = box_pooling
    if "mask_roi_extractor" in masks:
        pooling = _pooling(masks, "mask_roi_extractor", strides)
    elif "gamma" in pooling:
        raise UnsupportedSettingError(masks.name("mask_roi_extractor"), None)
    own = _same_in_all_stages(masks, "mask_head", classifiers) | {"threshold": threshold}
    settings.read(pooling | own, "mask_head")
    masks.ignore(*keys)
    masks.require_all_read()


def _same_in_all_stages(
    heads: ConfigNode, key: str, stages: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """The settings that a cascade may list for each stage, and that must be the same in all."""
    if any(stage != stages[0] for stage in stages):
        cause = "pooling or scoring that differs from stage to stage"
        raise UnsupportedSettingError(heads.name(key), "a list", cause)
    return stages[0] if stages else {}


def _pooling(heads: ConfigNode, key: str, strides: Sequence[int], *kinds: str) -> dict[str, Any]:
    extractors = heads.children(key) or [ConfigNode({})]
    return _same_in_all_stages(
        heads, key, [_read_extractor(one, strides, *kinds) for one in extractors]
    )


def _read_extractor(extractor: ConfigNode, strides: Sequence[int], *kinds: str) -> dict[str, Any]:
    require_type(extractor, "SingleRoIExtractor", part="ROI extractor")
    layer = extractor.child("roi_layer")
    is_deformable = require_type(layer, "RoIAlign", *kinds, part="ROI pooling") != "RoIAlign"
    layer.require("pool_mode", "avg")
    layer.ignore("use_torchvision", "output_channels", "deform_fc_channels")
    extractor.ignore("out_channels")
    finest_first = (list(strides[:count]) for count in (4, *range(1, len(strides) + 1)))
    pooled_strides = extractor.require("featmap_strides", *finest_first)
    return {
        "levels": len(pooled_strides),
        "canonical_scale": extractor.get("finest_scale", 56.0) * _CANONICAL_STRIDE / strides[0],
        "bins": layer.get(layer.first_alias("output_size", "out_size"), 7),
        "sampling_ratio": layer.get(layer.first_alias("sampling_ratio", "sample_num"), 0),
        "aligned": layer.get("aligned", True),
    } | ({"gamma": layer.get("gamma", 0.1)} if is_deformable else {})
