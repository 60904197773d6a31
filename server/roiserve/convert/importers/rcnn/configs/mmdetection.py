"""The settings of an MMDetection model, of version 2 or 3.

Every key of the model is honoured, known to change nothing, or refused by its name.
"""

from typing import Any

from pydantic import PositiveFloat, conlist

from roiserve.convert.importers.rcnn.configs.mmdetection_input import read_input
from roiserve.convert.importers.rcnn.configs.mmdetection_parts import (
    class_name,
    read_norm,
    require_type,
)
from roiserve.convert.importers.rcnn.configs.node import (
    ConfigNode,
    UnsupportedSettingError,
    optional_head,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import ModelError
from roiserve.spec.common import Count
from roiserve.spec.imported import DeltaWeights

_STRIDES = [4, 8, 16, 32, 64]
_MODELS = ("FasterRCNN", "MaskRCNN", "CascadeRCNN", "TwoStageDetector", "MaskScoringRCNN")
# The last three differ from the first only in training, or in their masks' scores.
_ROI_HEADS = (
    *("StandardRoIHead", "CascadeRoIHead"),
    *("PISARoIHead", "DynamicRoIHead", "MaskScoringRoIHead"),
)
_INJECTED_CFG_KEYS = (
    "train_cfg",
    "test_cfg",
)  # building a model overwrites these with the model's own
_BOX_HEADS = ("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead")
_SEMI_SUPERVISED = ("SoftTeacher", "SemiBaseDetector")
_LAST_WITH_NMS_POST = (2, 9)
_PositiveNumbers: Any = conlist(PositiveFloat, min_length=1)


def read_mmdetection(values: dict[str, Any], settings: ImportSettings) -> None:
    """Adds to `settings`, or raises `ModelError` for a setting that cannot be honoured."""
    root = ConfigNode(values)
    if "model" not in root:
        raise ModelError("its configuration has no model")
    model, preprocessor = _detector(root.child("model"), settings)
    require_type(model, *_MODELS, part="detector")
    if "bbox_roi_extractor" in model or "anchor_scales" in ConfigNode(model.raw("rpn_head") or {}):
        raise ModelError(
            "its configuration has MMDetection 1's layout, which does not say whether the weights "
            "use that version's box arithmetic"
        )
    test = (model if "test_cfg" in model else root).child("test_cfg")  # before 2.8 it stood alone
    if test.raw("type") == "TestLoop":
        test = ConfigNode({})

    _read_backbone(model.child("backbone"), settings)
    _read_neck(model, settings)
    _read_proposals(model.child("rpn_head"), test.child("rpn"), settings)
    heads, rcnn_test_cfg = model.child("roi_head"), test.child("rcnn")
    require_type(heads, *_ROI_HEADS, part="ROI head")
    _read_box_head(heads, rcnn_test_cfg, settings)
    with optional_head(settings, "masks"):
        _read_mask_head(heads, rcnn_test_cfg, settings)
    read_input(root, preprocessor, settings)
    model.ignore("train_cfg", "test_cfg")
    for part in (model, test, preprocessor):
        part.require_all_read()


def _detector(model: ConfigNode, settings: ImportSettings) -> tuple[ConfigNode, ConfigNode]:
    """The detector and its data preprocessor, from inside any model that wraps them."""
    preprocessor = model.child("data_preprocessor")
    if "detector" not in model:
        return model, preprocessor
    if class_name(model) in _SEMI_SUPERVISED:
        predict_on = model.child("semi_test_cfg").raw("predict_on", "teacher")
        settings.read({"copy": "teacher" if predict_on == "teacher" else "student"})
    else:
        settings.warnings.append(f"only the detector inside its {class_name(model)!a} is imported")
    detector = model.child("detector")
    detector.ignore("data_preprocessor")  # the wrapper's own prepares the images
    if "data_preprocessor" not in model:
        preprocessor = detector.child("data_preprocessor")
    elif class_name(preprocessor) == "MultiBranchDataPreprocessor":
        preprocessor = preprocessor.child("data_preprocessor")
    return detector, preprocessor


def _read_backbone(resnet: ConfigNode, settings: ImportSettings) -> None:
    require_type(resnet, "ResNet", "ResNeXt", part="backbone")
    resnet.require("dcn", None, cause="deformable convolution")
    resnet.require("plugins", None, [], cause="an attention block in the backbone")
    resnet.require("num_stages", 4, cause="a backbone with no feature pyramid (C4 or DC5)")
    resnet.require("dilations", [1] * 4, cause="a backbone with no feature pyramid (C4 or DC5)")
    resnet.require("strides", [1, 2, 2, 2])
    resnet.require("out_indices", [0, 1, 2, 3])
    resnet.require("deep_stem", False)
    resnet.require("avg_down", False)
    resnet.require("stem_channels", None, 64)
    resnet.require("base_channels", 64)
    norm, groups = read_norm(resnet, settings, default="BatchNorm")
    is_caffe = resnet.require("style", "pytorch", "caffe") == "caffe"
    settings.read({"stride_in_1x1": is_caffe, "norm_groups": groups}, "backbone")
    settings.read({"epsilon": 1e-5})
    if "depth" in resnet:
        settings.expected |= {
            "trunk": (f"resnet{resnet.get('depth', 50)}", resnet.name("depth")),
            "groups": (resnet.get("groups", 1), resnet.name("groups")),
            "trunk norm": (norm, resnet.name("norm_cfg")),
        }
    resnet.ignore("frozen_stages", "norm_eval", "with_cp", "zero_init_residual")
    resnet.ignore("in_channels", "base_width", "stage_with_dcn")


def _read_neck(model: ConfigNode, settings: ImportSettings) -> None:
    if isinstance(necks := model.raw("neck"), list):
        raise UnsupportedSettingError(
            model.name("neck"), [ConfigNode(one).raw("type") for one in necks], "a second neck"
        )
    neck = model.child("neck")
    require_type(neck, "FPN", part="neck")
    neck.require("num_outs", 5)
    neck.require("start_level", 0)
    neck.require("end_level", -1, 3)
    neck.require("add_extra_convs", False)
    neck.require("no_norm_on_lateral", False)
    neck.require("act_cfg", None)
    neck.require("upsample_cfg", {"mode": "nearest"}, {"mode": "nearest", "scale_factor": 2})
    settings.read({"pyramid_norm_groups": read_norm(neck, settings)[1]}, "backbone")
    neck.ignore("in_channels", "out_channels", "relu_before_extra_convs", "extra_convs_on_inputs")


def _read_proposals(rpn: ConfigNode, test: ConfigNode, settings: ImportSettings) -> None:
    require_type(rpn, "RPNHead", part="proposal network")
    loss = rpn.child("loss_cls")
    loss.require("use_sigmoid", True, cause="a softmax in the proposal network")
    loss.ignore("*")
    if "anchor_generator" in rpn:
        _read_anchors(rpn.child("anchor_generator"), settings)
    settings.read({"proposal_delta_weights": _delta_weights(rpn, (1, 1, 1, 1))})
    rpn.ignore("in_channels", "feat_channels", "num_convs", "num_classes")
    rpn.ignore("loss_bbox", "reg_decoded_bbox", *_INJECTED_CFG_KEYS)

    test.require("nms_across_levels", False)
    for ours, key in (
        ("proposals.pre_nms_top_n", "nms_pre"),
        ("proposals.post_nms_top_n", _key_of_post_nms(test, settings.peek("mmdet_version"))),
    ):
        if key in test:
            with overridable_by_flags(settings, ours):
                settings.read({ours: test.get(key, 0, Count)})
    own = _read_nms(test) | {"min_score": 0, "min_side": max(0, test.get("min_bbox_size", 0.0))}
    if "nms_thr" in test:
        own["iou_threshold"] = test.get("nms_thr", 0.7)
    settings.read(own, "proposals")


def _key_of_post_nms(test: ConfigNode, version: tuple[int, int] | None) -> str:
    """Up to 2.9, `nms_post` limits the proposals, and `max_num` does nothing. Then they swap."""
    is_old = version <= _LAST_WITH_NMS_POST if version else "max_per_img" not in test
    if is_old and "nms" not in test:  # that came with 2.10, so it marks a newer file
        return test.first_alias("nms_post", "max_per_img", "max_num")
    test.ignore("nms_post")
    return test.first_alias("max_per_img", "max_num")


def _read_anchors(generator: ConfigNode, settings: ImportSettings) -> None:
    require_type(generator, "AnchorGenerator", part="anchor")
    generator.require("strides", _STRIDES)
    generator.require("scale_major", True)
    generator.require("centers", None)
    generator.require("center_offset", 0)
    generator.ignore(
        "use_box_type", "base_sizes", "scales", "octave_base_scale", "scales_per_octave"
    )
    with overridable_by_flags(settings, "proposals.anchor_sizes"):
        settings.read({"anchor_sizes": _anchor_sizes(generator)}, "proposals")
    with overridable_by_flags(settings, "proposals.anchor_ratios"):
        ratios: list[float] = generator.get("ratios", [], _PositiveNumbers)
        settings.read({"anchor_ratios": [ratios] * len(_STRIDES)}, "proposals")


def _anchor_sizes(generator: ConfigNode) -> list[list[float]]:
    bases = generator.get("base_sizes", None, _PositiveNumbers | None) or _STRIDES
    if "scales" in generator:
        scales: list[float] = generator.get("scales", [], _PositiveNumbers)
    else:
        first = generator.get("octave_base_scale", 4.0)
        count = generator.get("scales_per_octave", 1, Count)
        scales = [first * 2 ** (index / count) for index in range(count)]
    return [[base * scale for scale in scales] for base in bases]


def _delta_weights(head: ConfigNode, default_stds: DeltaWeights) -> tuple[float, ...]:
    coder = head.child("bbox_coder")
    require_type(coder, "DeltaXYWHBBoxCoder", part="box coder")
    coder.require("target_means", [0] * 4)
    coder.require("clip_border", True, cause="a box that is not clipped to its image")
    coder.require("add_ctr_clamp", False)
    coder.ignore("ctr_clamp", "use_box_type")
    default = (1, 1, 1, 1) if "bbox_coder" in head else default_stds
    return tuple(1 / std for std in coder.get("target_stds", default, DeltaWeights))


def _read_nms(test: ConfigNode) -> dict[str, float]:
    nms = test.child("nms")
    require_type(nms, "nms", part="suppression")
    nms.require("class_agnostic", False, cause="suppression across classes")
    nms.ignore("split_thr")
    key = nms.first_alias("iou_threshold", "iou_thr")
    return {"iou_threshold": nms.get(key, 0.5)} if key in nms else {}


def _read_box_head(heads: ConfigNode, test: ConfigNode, settings: ImportSettings) -> None:
    heads.require("shared_head", None, cause="a backbone with no feature pyramid (C4 or DC5)")
    if "bbox_roi_extractor" in heads:
        pooling = _pooling(heads, "bbox_roi_extractor")
        settings.expected["bins"] = pooling["bins"], heads.name("bbox_roi_extractor")
        settings.read(pooling, "roi_head")
    if "bbox_head" in heads:
        stages = heads.children("bbox_head")
        stages *= heads.get("num_stages", 1) if len(stages) == 1 else 1
        first, *later = (_read_stage(stage, settings) for stage in stages)
        settings.read({"delta_weights": first, "later_delta_weights": later}, "roi_head")
        settings.expected["stages"] = len(stages), heads.name("bbox_head")
    heads.ignore("num_stages", "stage_loss_weights", *_INJECTED_CFG_KEYS)

    thresholds: dict[str, Any] = _read_nms(test)
    if "score_thr" in test:
        thresholds["min_score"] = test.get("score_thr", 0.05)
    if "max_per_img" in test:
        thresholds["max_boxes"] = test.get("max_per_img", 100)
    settings.read(thresholds, "thresholds")


def _read_stage(stage: ConfigNode, settings: ImportSettings) -> tuple[float, ...]:
    """Reads one box head, and returns its deltas' weights."""
    require_type(stage, *_BOX_HEADS, part="box head")
    loss = stage.child("loss_cls")
    if "Seesaw" in str(loss.raw("type")):
        require_type(loss, "CrossEntropyLoss")
    loss.require("use_sigmoid", False, cause="a sigmoid in place of the box head's softmax")
    loss.ignore("*")
    for key in ("cls_predictor_cfg", "reg_predictor_cfg"):
        require_type(stage.child(key), "Linear", part="classifier")
    for key in ("num_cls_convs", "num_cls_fcs", "num_reg_convs", "num_reg_fcs"):
        stage.require(key, 0, cause="a box head with separate branches")
    stage.require("with_avg_pool", False)
    stage.require("with_cls", True)
    stage.require("with_reg", True)
    stage.require("predict_box_type", "hbox")
    settings.read({"norm_groups": read_norm(stage, settings)[1]}, "roi_head")
    if "num_classes" in stage:
        settings.expected["classes"] = stage.get("num_classes", 80), stage.name("num_classes")
    stage.ignore("*_channels", "num_shared_*", "roi_feat_size", "reg_class_agnostic")
    stage.ignore("loss_bbox", "reg_decoded_bbox")
    return _delta_weights(stage, (0.1, 0.1, 0.2, 0.2))


def _read_mask_head(heads: ConfigNode, test: ConfigNode, settings: ImportSettings) -> None:
    # These have nodes of their own, so that a key which is not read costs only the masks.
    keys = ("mask_head", "mask_roi_extractor", "mask_iou_head")
    masks = ConfigNode({key: heads.raw(key) for key in keys}, heads.path)
    threshold = test.get("mask_thr_binary", 0.5)
    if "mask_head" not in masks:
        if "bbox_roi_extractor" in heads:  # or the configuration is only a fragment
            settings.disabled_heads["masks"] = f"{heads.path} has no mask_head"
        return
    settings.expected["masks"] = True, masks.name("mask_head")
    if "mask_iou_head" in masks:
        raise UnsupportedSettingError(
            masks.name("mask_iou_head"), "set", "Mask Scoring R-CNN's mask head"
        )
    if not 0 < threshold <= 1:
        raise UnsupportedSettingError(test.name("mask_thr_binary"), threshold, "a soft mask")
    for head in masks.children("mask_head"):
        require_type(head, "FCNMaskHead", part="mask head")
        require_type(head.child("predictor_cfg"), "Conv", "Conv2d", part="mask classifier")
        head.require("upsample_cfg", {"type": "deconv", "scale_factor": 2})
        head.require("conv_kernel_size", 3)
        settings.read({"norm_groups": read_norm(head, settings)[1]}, "mask_head")
        head.ignore("*_channels", "num_*", "roi_feat_size", "class_agnostic", "loss_mask")
    if "mask_roi_extractor" in masks:
        pooling = _pooling(masks, "mask_roi_extractor")
    else:
        pooling = _pooling(heads, "bbox_roi_extractor")
    settings.read(pooling | {"threshold": threshold}, "mask_head")
    masks.ignore(*keys)
    masks.require_all_read()


def _pooling(heads: ConfigNode, key: str) -> dict[str, Any]:
    """One extractor's settings. A cascade may list one for each stage, if they are alike."""
    first, *others = map(_read_extractor, heads.children(key) or [ConfigNode({})])
    if any(other != first for other in others):
        raise UnsupportedSettingError(
            heads.name(key), "a list", "pooling that differs from stage to stage"
        )
    return first


def _read_extractor(extractor: ConfigNode) -> dict[str, Any]:
    require_type(extractor, "SingleRoIExtractor", part="ROI extractor")
    layer = extractor.child("roi_layer")
    require_type(layer, "RoIAlign", part="ROI pooling")
    layer.require("pool_mode", "avg")
    layer.ignore("use_torchvision")
    extractor.ignore("out_channels")
    strides = extractor.require("featmap_strides", *(_STRIDES[:count] for count in (4, 1, 2, 3, 5)))
    return {
        "levels": len(strides),
        "canonical_scale": 4 * extractor.get("finest_scale", 56.0),
        "bins": layer.get(layer.first_alias("output_size", "out_size"), 7),
        "sampling_ratio": layer.get(layer.first_alias("sampling_ratio", "sample_num"), 0),
        "aligned": layer.get("aligned", True),
    }
