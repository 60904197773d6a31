"""Detectron2's LazyConfig, as its trainer saves it: a tree of constructors and their arguments.

It is translated to the keys of a yacs file, for the one reader of Detectron2's settings. An
argument that the file leaves out has its constructor's default, which is not always that of yacs.
"""

import math
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from roiserve.convert.importers.rcnn.configs.detectron2 import read_detectron2
from roiserve.convert.importers.rcnn.configs.detectron2_lazy_backbone import (
    translate_backbone,
    translate_res5_head,
)
from roiserve.convert.importers.rcnn.configs.detectron2_lazy_parts import Call, Translation
from roiserve.convert.importers.rcnn.configs.interpolation import resolve_interpolations
from roiserve.convert.importers.rcnn.configs.node import (
    MISSING,
    CodePlaceholder,
    NonEmptyFloats,
    NonEmptyNames,
    UnsupportedSettingError,
    optional_head,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.spec.common import Count, Side
from roiserve.spec.rcnn import DeltaWeights

_TRAINING_ONLY_ARGUMENTS = (
    *("*loss*", "*_matcher", "*_matchers", "batch_size_per_image", "positive_fraction"),
    *("smooth_l1_beta", "vis_period"),
)
_SHAPE_ARGUMENTS = ("input_shape", "in_channels", "num_anchors", "*_dims")  # the weights have them
_SCALE_CLAMP = math.log(1000 / 16)
_BILINEAR = 2  # Pillow's number for it
_SHORT_SIDE, _LONG_SIDE = "preprocessing.short_side", "preprocessing.long_side"
_Strides = dict[str, int]
"""The stride of each map that the backbone gives, by its name, finest first."""


def is_lazy_config(values: dict[str, Any]) -> bool:
    return isinstance(values.get("model"), dict) and "_target_" in values["model"]


def read_lazy_config(values: dict[str, Any], settings: ImportSettings) -> None:
    """Adds to `settings`, or raises `ModelError` for a setting that cannot be honoured."""
    values, yacs = resolve_interpolations(values), Translation(settings)
    with Call(values["model"], "model", "GeneralizedRCNN", "RetinaNet") as model:
        yacs.put("MODEL.META_ARCHITECTURE", model.target, model.name("_target_"))
        translate_backbone(model, yacs)
        _translate_input(values, model, yacs)
        if model.target == "RetinaNet":
            strides = _translate_retinanet(model, yacs)
        else:
            strides = _translate_proposals(model, yacs)
            _translate_roi_heads(model, strides, yacs)
        model.ignore(*_TRAINING_ONLY_ARGUMENTS)
    if names := _lookup(values, "dataloader.train.dataset.names"):
        datasets = [names] if isinstance(names, str) else names
        yacs.put("DATASETS.TRAIN", datasets, "dataloader.train.dataset.names")
    read_detectron2(yacs.yacs_values(), settings, yacs.spellings)
    # In yacs the strides come from the backbone. Here they are arguments, which could differ.
    settings.expected["strides"] = list(strides.values()), yacs.spellings["strides"]


def _lookup(values: Any, path: str) -> Any:
    for key in path.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _translate_input(values: dict[str, Any], model: Call, yacs: Translation) -> None:
    """The test mapper prepares the pixels. The model's `input_format` is only for drawing them."""
    yacs.copy("MODEL.PIXEL_MEAN", model, "pixel_mean")
    yacs.copy("MODEL.PIXEL_STD", model, "pixel_std")
    path, stated = "dataloader.test.mapper", model.raw("input_format")
    if image_format := _lookup(values, f"{path}.image_format"):
        yacs.put("INPUT.FORMAT", image_format, f"{path}.image_format")
        if stated and stated != image_format:
            yacs.settings.warnings.append(
                f"{path}.image_format is used, as in Detectron2's evaluation, though "
                f"{model.name('input_format')} differs"
            )
    else:
        yacs.copy("INPUT.FORMAT", model, "input_format")

    resize = None
    with overridable_by_flags(yacs.settings, _SHORT_SIDE, _LONG_SIDE):
        resize = _find_resizing(Call(_lookup(values, path), path, "DatasetMapper"))
        if resize is None:
            yacs.put("INPUT.MIN_SIZE_TEST", 0, f"{path}.augmentations")
    if resize is not None:
        _translate_sides(resize, yacs)


def _find_resizing(mapper: Call) -> Call | None:
    """The mapper's only augmentation, if it has one."""
    with mapper:
        mapper.ignore("image_format", "is_train", "use_*", "instance_mask_format", "keypoint_*")
        mapper.ignore("recompute_boxes", "precomputed_proposal_topk")
        if mapper.required("augmentations") == []:
            return None
        resize, *others = mapper.calls("augmentations", "ResizeShortestEdge")
    if others:
        raise UnsupportedSettingError(others[0].path, others[0].target, "resizing twice")
    with resize:
        match resize.raw("interp", _BILINEAR):
            case CodePlaceholder("object/apply:PIL.Image.Resampling", [number]) | number:
                if number != _BILINEAR:
                    cause = "any resampling but bilinear"
                    raise UnsupportedSettingError(resize.name("interp"), number, cause)
        resize.ignore("short_edge_length", "max_size", "sample_style", "is_range")
    return resize


def _translate_sides(resize: Call, yacs: Translation) -> None:
    with overridable_by_flags(yacs.settings, _SHORT_SIDE):
        short_side = _one_number(resize, "short_edge_length")
        yacs.put("INPUT.MIN_SIZE_TEST", short_side, resize.name("short_edge_length"))
        if not short_side:
            return
    with overridable_by_flags(yacs.settings, _LONG_SIDE):
        if "max_size" not in resize:
            raise UnsupportedSettingError(resize.name("max_size"), MISSING, "an unlimited size")
        yacs.copy("INPUT.MAX_SIZE_TEST", resize, "max_size", kind=Side)


def _translate_anchors(owner: Call, features: str, yacs: Translation) -> _Strides:
    maps = owner.get(features, owner.required(features), NonEmptyNames)
    with owner.call("anchor_generator", "DefaultAnchorGenerator") as anchors:
        yacs.copy("MODEL.ANCHOR_GENERATOR.SIZES", anchors, "sizes")
        yacs.copy("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", anchors, "aspect_ratios")
        yacs.copy("MODEL.ANCHOR_GENERATOR.OFFSET", anchors, "offset", 0.5)
        one_for_each = Annotated[list[Side], Field(min_length=len(maps), max_length=len(maps))]
        strides = yacs.copy("strides", anchors, "strides", kind=one_for_each)
    return dict(zip(maps, strides, strict=True))


def _delta_weights(owner: Call) -> tuple[DeltaWeights, str]:
    """The weights of a part's box deltas, and their key."""
    with owner.call("box2box_transform", "Box2BoxTransform") as transform:
        transform.require("scale_clamp", _SCALE_CLAMP)
        weights = transform.get("weights", transform.required("weights"), DeltaWeights)
    return weights, transform.name("weights")


def _translate_retinanet(model: Call, yacs: Translation) -> _Strides:
    section = "MODEL.RETINANET"
    yacs.copy(f"{section}.IN_FEATURES", model, "head_in_features")
    yacs.copy(f"{section}.NUM_CLASSES", model, "num_classes")
    yacs.copy(f"{section}.SCORE_THRESH_TEST", model, "test_score_thresh", 0.05)
    yacs.copy(f"{section}.NMS_THRESH_TEST", model, "test_nms_thresh", 0.5)
    yacs.copy(f"{section}.TOPK_CANDIDATES_TEST", model, "test_topk_candidates", 1000)
    yacs.copy("TEST.DETECTIONS_PER_IMAGE", model, "max_detections_per_image", 100, Count)
    yacs.put(f"{section}.BBOX_REG_WEIGHTS", *_delta_weights(model))
    with model.call("head", "RetinaNetHead") as head:
        yacs.copy_norm(f"{section}.NORM", "head.norm_groups", head, "norm", "")
        if "head.norm_groups" in yacs.settings.unreadable:  # and batch normalisation is refused
            raise UnsupportedSettingError(head.name("norm"), head.raw("norm"))
        head.ignore(*_SHAPE_ARGUMENTS, "num_classes", "prior_prob")
    return _translate_anchors(model, "head_in_features", yacs)


def _translate_proposals(model: Call, yacs: Translation) -> _Strides:
    with model.call("proposal_generator", "RPN") as rpn:
        yacs.copy("MODEL.RPN.IN_FEATURES", rpn, "in_features")
        yacs.copy("MODEL.RPN.NMS_THRESH", rpn, "nms_thresh", 0.7)
        yacs.copy("MODEL.PROPOSAL_GENERATOR.MIN_SIZE", rpn, "min_box_size", 0.0)
        yacs.put("MODEL.RPN.BBOX_REG_WEIGHTS", *_delta_weights(rpn))
        for limit in ("pre_nms_topk", "post_nms_topk"):
            _in_training, in_testing = rpn.get(limit, rpn.required(limit), tuple[Any, Any])
            yacs.put(f"MODEL.RPN.{limit.upper()}_TEST", in_testing, rpn.name(f"{limit}[1]"))
        with rpn.call("head", "StandardRPNHead") as head:
            head.require("box_dim", 4)
            head.ignore(*_SHAPE_ARGUMENTS)
        rpn.ignore(*_TRAINING_ONLY_ARGUMENTS, "anchor_boundary_thresh")
        return _translate_anchors(rpn, "in_features", yacs)


def _translate_roi_heads(model: Call, strides: _Strides, yacs: Translation) -> None:
    with model.call("roi_heads", "StandardROIHeads", "CascadeROIHeads", "Res5ROIHeads") as heads:
        yacs.put("MODEL.ROI_HEADS.NAME", heads.target, heads.name("_target_"))
        has_res5 = heads.target == "Res5ROIHeads"
        prefix = "" if has_res5 else "box_"
        yacs.copy("MODEL.ROI_HEADS.IN_FEATURES", heads, f"{prefix}in_features")
        _translate_pooler(heads, prefix, "MODEL.ROI_BOX_HEAD", "roi_head", strides, yacs)
        if has_res5:
            translate_res5_head(heads, yacs)
        _translate_box_stages(heads, yacs)
        for kind, target in (
            ("mask", "MaskRCNNConvUpsampleHead"),
            ("keypoint", "KRCNNConvDeconvUpsampleHead"),
        ):
            switch = f"{kind}_head" if has_res5 else f"{kind}_in_features"
            yacs.put(f"MODEL.{kind.upper()}_ON", switch in heads, heads.name(switch))
            if switch in heads:
                with optional_head(yacs.settings, f"{kind}s"):
                    _translate_instance_head(heads, kind, target, strides, yacs)
            heads.ignore(f"{kind}_in_features", f"{kind}_pooler", f"{kind}_head")
        heads.ignore(
            *_TRAINING_ONLY_ARGUMENTS, "num_classes", "proposal_append_gt", "train_on_pred_boxes"
        )


def _translate_box_stages(heads: Call, yacs: Translation) -> None:
    section, head_class = "MODEL.ROI_BOX_HEAD", "FastRCNNConvFCHead"
    if heads.target == "CascadeROIHeads":
        box_heads = heads.calls("box_heads", head_class)
        predictors = heads.calls("box_predictors", "FastRCNNOutputLayers")
        weights = [_delta_weights(predictor)[0] for predictor in predictors]
        key = heads.name("box_predictors")
        yacs.put("MODEL.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS", weights, key)
    else:
        box_heads = [] if heads.target == "Res5ROIHeads" else [heads.call("box_head", head_class)]
        predictors = [heads.call("box_predictor", "FastRCNNOutputLayers")]
        yacs.put(f"{section}.BBOX_REG_WEIGHTS", *_delta_weights(predictors[0]))
    for head in box_heads:
        with head:
            yacs.put(f"{section}.NAME", head.target, head.name("_target_"))
            yacs.copy_norm(f"{section}.NORM", "roi_head.norm_groups", head, "conv_norm", "")
            head.ignore(*_SHAPE_ARGUMENTS)

    last = predictors[-1]  # a cascade uses no other stage's thresholds
    yacs.copy("MODEL.ROI_HEADS.SCORE_THRESH_TEST", last, "test_score_thresh", 0.0)
    yacs.copy("MODEL.ROI_HEADS.NMS_THRESH_TEST", last, "test_nms_thresh", 0.5)
    yacs.copy("TEST.DETECTIONS_PER_IMAGE", last, "test_topk_per_image", 100, Count)
    for predictor in predictors:
        with predictor:
            yacs.copy("MODEL.ROI_HEADS.NUM_CLASSES", predictor, "num_classes")
            yacs.copy(f"{section}.USE_SIGMOID_CE", predictor, "use_sigmoid_ce", False)
            predictor.ignore("test_score_thresh", "test_nms_thresh", "test_topk_per_image")
            predictor.ignore(*_TRAINING_ONLY_ARGUMENTS, "input_shape", "cls_agnostic_bbox_reg")


def _translate_instance_head(
    heads: Call, kind: str, target: str, strides: _Strides, yacs: Translation
) -> None:
    section, ours = f"MODEL.ROI_{kind.upper()}_HEAD", f"{kind}_head"
    with heads.call(f"{kind}_head", target) as head:
        if kind == "mask":
            yacs.copy_norm(f"{section}.NORM", f"{ours}.norm_groups", head, "conv_norm", "")
        head.ignore(*_TRAINING_ONLY_ARGUMENTS, *_SHAPE_ARGUMENTS, "num_classes", "num_keypoints")
    if heads.target != "Res5ROIHeads":  # whose masks share the boxes' features
        _translate_pooler(heads, f"{kind}_", section, ours, strides, yacs)


def _translate_pooler(
    heads: Call, prefix: str, section: str, ours: str, strides: _Strides, yacs: Translation
) -> None:
    """`prefix` starts the names of the head's arguments, and `ours` is its part of `model.json`."""
    key, maps = f"{prefix}in_features", list(strides)
    features = heads.get(key, heads.required(key), NonEmptyNames)
    first = maps.index(features[0]) if features[0] in maps else 0
    if features != maps[first : first + len(features)]:
        cause = "pooling from other maps than a run of those that the proposals come from"
        raise UnsupportedSettingError(heads.name(key), features, cause)
    yacs.put(f"{ours}.levels", len(features), heads.name(key))
    if first:
        yacs.put(f"{ours}.first_level", first, heads.name(key))

    with heads.call(f"{prefix}pooler", "ROIPooler") as pooler:
        scales = pooler.get("scales", pooler.required("scales"), NonEmptyFloats)
        if scales != [1 / strides[name] for name in features]:
            cause = f"a scale that differs from {yacs.spellings['strides']}"
            raise UnsupportedSettingError(pooler.name("scales"), scales, cause)
        bins = _one_number(pooler, "output_size")
        yacs.put(f"{section}.POOLER_RESOLUTION", bins, pooler.name("output_size"))
        yacs.copy(f"{section}.POOLER_SAMPLING_RATIO", pooler, "sampling_ratio")
        yacs.copy(f"{section}.POOLER_TYPE", pooler, "pooler_type")
        yacs.copy(f"{ours}.canonical_scale", pooler, "canonical_box_size", 224, PositiveFloat)
        yacs.copy(f"{ours}.canonical_level", pooler, "canonical_level", 4, NonNegativeInt)


def _one_number(call: Call, key: str) -> int:
    """An argument that is a whole number, or a list in which they are all the same."""
    value = call.get(key, call.required(key), NonNegativeInt | list[NonNegativeInt])
    numbers: set[int] = set(value) if isinstance(value, list) else {value}
    if len(numbers) != 1:
        raise UnsupportedSettingError(call.name(key), value)
    return numbers.pop()
