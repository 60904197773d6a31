"""Detectron2's settings. A key that a file leaves out has Detectron2's own default."""

import re
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from roiserve.convert.importers.rcnn.configs.node import (
    ConfigNode,
    NonEmptyFloats,
    NonEmptyNames,
    UnsupportedSettingError,
    exportable_backbone,
    optional_head,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.refusals import RefusalError
from roiserve.convert.importers.rcnn.settings import DELTA_WEIGHTS, ImportSettings
from roiserve.core.errors import ModelError
from roiserve.spec.backbone import NO_NECK
from roiserve.spec.coco import COCO_NAMES
from roiserve.spec.common import Count
from roiserve.spec.rcnn import DeltaWeights

STAGES = ["res2", "res3", "res4", "res5"]
NO_PYRAMID, PYRAMID = "build_resnet_backbone", "build_resnet_fpn_backbone"
RETINANET_PYRAMID = "build_retinanet_resnet_fpn_backbone"
_RETINANET_MAPS = ["p3", "p4", "p5", "p6", "p7"]
BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_NORMS = {"": "no norm", "GN": "GroupNorm"} | dict.fromkeys(BATCH_NORMS, "BatchNorm")
_OTHER_MODELS = {
    "PanopticFPN": "panoptic segmentation",
    "SemanticSegmentor": "semantic segmentation",
    "ProposalNetwork": "a proposal network with no box head",
}
_TRAINING_ONLY_KEYS = (
    *("*_TRAIN", "*_TRAIN_*", "*LOSS*", "IOU_*", "IOUS", "BATCH_SIZE_PER_IMAGE"),
    *("POSITIVE_FRACTION", "SMOOTH_L1_BETA"),
)
# Detectron2's defaults make a C4 model. Any other needs these keys, and a pyramid needs the last.
_REQUIRED_KEYS = ("ROI_HEADS.NAME", "ROI_HEADS.IN_FEATURES", "RPN.IN_FEATURES", "ROI_BOX_HEAD.NAME")
_PYRAMID_KEYS = ("BACKBONE.NAME", "FPN.IN_FEATURES")
_BUILT_IN_DATASETS = {
    r"coco_20\d\d_(train|val|minival|valminusminival)(_100)?": COCO_NAMES,
    r"keypoints_coco_20\d\d_\w+": COCO_NAMES[:1],
}
_NonEmptyDeltaWeights = Annotated[list[DeltaWeights], Field(min_length=1)]


def read_detectron2(
    values: dict[str, Any], settings: ImportSettings, spellings: dict[str, str] | None = None
) -> None:
    """Adds to `settings`, or raises `ModelError` for a setting that cannot be honoured."""
    root = ConfigNode(values, spellings=spellings)
    if not any(str(key).isupper() for key in values):
        raise ModelError("its configuration has no MODEL section. Pass its trainer's config.yaml.")
    model, image, test = root.child("MODEL"), root.child("INPUT"), root.child("TEST")
    architecture = model.raw("META_ARCHITECTURE")
    cause = _OTHER_MODELS.get(str(architecture), "")
    architecture = model.require("META_ARCHITECTURE", "GeneralizedRCNN", "RetinaNet", cause=cause)
    is_retinanet = architecture == "RetinaNet"
    model.require("LOAD_PROPOSALS", False, cause="Fast R-CNN, whose proposals come from a file,")
    if not spellings:  # a translation is whole
        _require_complete_config(model, is_retinanet)
    detector = "RetinaNet" if is_retinanet else "R-CNN"
    settings.expected["detector"] = detector, model.name("META_ARCHITECTURE")
    if settings.exports_backbone:
        maps = _exported_feature_names(model, is_retinanet, settings)
    else:
        with exportable_backbone():
            maps = _read_backbone(model, settings)
    _read_input(model, image, settings)
    _read_anchors(model.child("ANCHOR_GENERATOR"), len(maps), settings)
    if is_retinanet:
        _read_retinanet(model, maps, settings)
    else:
        _read_proposals(model, maps, settings)
        _read_instance_heads(model, _read_box_head(model, maps, settings), settings)
    settings.read({"max_boxes": test.get("DETECTIONS_PER_IMAGE", 100)}, "thresholds")
    _read_class_names(root.child("DATASETS"), settings)

    augmentation = test.child("AUG")
    if augmentation.get("ENABLED", False):
        settings.warnings.append("TEST.AUG is left out, as it is in Detectron2's DefaultPredictor")
    augmentation.ignore("*")
    test.ignore("EXPECTED_RESULTS", "EVAL_PERIOD", "KEYPOINT_OKS_SIGMAS", "PRECISE_BN")
    model.ignore("DEVICE", "WEIGHTS", "RETINANET", "SEM_SEG_HEAD", "PANOPTIC_FPN")
    # Only the user's own code could read any other key, and only an exported backbone can have any.
    unknown = [name for part in (model, image, test) for name, _ in part.unread()]
    if unknown and not settings.exports_backbone:
        listed = ", ".join(unknown)
        settings.warnings.append(f"these are not Detectron2's settings, and are not used: {listed}")


def _require_complete_config(model: ConfigNode, is_retinanet: bool) -> None:
    """Refuses a file of overrides, which the user's script lays over one of the zoo's."""

    def value_of(key: str) -> Any:
        section, name = key.split(".")
        return ConfigNode(model.raw(section) or {}, model.name(section)).raw(name)

    required: tuple[str, ...]
    if is_retinanet:
        required = _PYRAMID_KEYS
    elif value_of("ROI_HEADS.NAME") == "Res5ROIHeads":
        required = ()
    elif "res" in str(value_of("ROI_HEADS.IN_FEATURES")):
        required = _REQUIRED_KEYS
    else:
        required = _PYRAMID_KEYS + _REQUIRED_KEYS
    if value_of("BACKBONE.NAME") not in (None, PYRAMID, RETINANET_PYRAMID):
        required = tuple(key for key in required if key not in _PYRAMID_KEYS)
    if missing := [key for key in required if value_of(key) is None]:
        raise RefusalError(
            f"its configuration holds only overrides: {model.name(missing[0])} is not set",
            "Name the file that your script loads first, in a line such as `_BASE_: "
            "detectron2/configs/COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml`, or pass the "
            "config.yaml that the trainer wrote.",
        )


def _read_class_names(datasets: ConfigNode, settings: ImportSettings) -> None:
    """A configuration has no names, but Detectron2's own data sets have known ones."""
    trained_on = datasets.raw("TRAIN")
    if not trained_on or not isinstance(trained_on, list | tuple):
        return
    for pattern, names in _BUILT_IN_DATASETS.items():
        if all(re.fullmatch(pattern, str(one)) for one in trained_on):
            settings.class_names[f"from COCO, which {datasets.name('TRAIN')} names"] = names


def _read_backbone(model: ConfigNode, settings: ImportSettings) -> list[str]:
    """Returns the names of the maps that it gives the heads."""
    backbone, resnet, pyramid = map(model.child, ("BACKBONE", "RESNETS", "FPN"))
    kind = backbone.require("NAME", NO_PYRAMID, PYRAMID, RETINANET_PYRAMID, cause="its backbone")
    backbone.ignore("FREEZE_AT")
    _read_resnet(resnet, has_pyramid=kind != NO_PYRAMID, settings=settings)
    if kind == NO_PYRAMID:
        pyramid.ignore("*")
        settings.read({"canvas_step": 1}, "preprocessing")
        settings.expected["neck"] = NO_NECK, backbone.name("NAME")
        return [max(resnet.get("OUT_FEATURES", ["res4"], NonEmptyNames))]

    stages = pyramid.require("IN_FEATURES", *(STAGES[first:] for first in range(len(STAGES))))
    pyramid.require("FUSE_TYPE", "sum")
    pyramid.ignore("OUT_CHANNELS")
    resnet.ignore("OUT_FEATURES")
    levels = range(6 - len(stages), 8 if kind == RETINANET_PYRAMID else 7)
    settings.expected |= {
        "pyramid norm": (_NORMS[pyramid.require("NORM", *_NORMS)], pyramid.name("NORM")),
        "strides": ([2**level for level in levels], pyramid.name("IN_FEATURES")),
    }
    settings.read({"canvas_step": 32}, "preprocessing")
    settings.read({"source": "trunk", "relu": True}, "backbone.extra_levels")
    return [f"p{level}" for level in levels]


def _exported_feature_names(
    model: ConfigNode, is_retinanet: bool, settings: ImportSettings
) -> list[str]:
    """Returns the names of the maps that are to be exported: those that the anchors lie on."""
    settings.read({"epsilon": 1e-5})
    if is_retinanet:
        return model.child("RETINANET").get("IN_FEATURES", _RETINANET_MAPS, NonEmptyNames)
    return model.child("RPN").get("IN_FEATURES", ["res4"], NonEmptyNames)


def _read_resnet(resnet: ConfigNode, has_pyramid: bool, settings: ImportSettings) -> None:
    dilations = (1,) if has_pyramid else (1, 2)
    is_dilated = resnet.require("RES5_DILATION", *dilations, cause="a dilated backbone") == 2
    resnet.require("STEM_OUT_CHANNELS", 64)
    norm = resnet.require("NORM", *BATCH_NORMS, "GN")
    by_stage: list[bool] = resnet.get("DEFORM_ON_PER_STAGE", [], list[bool])
    deformable_stages = [stage for stage, is_deformable in enumerate(by_stage, 1) if is_deformable]
    settings.expected |= {
        "trunk": (f"resnet{resnet.get('DEPTH', 50)}", resnet.name("DEPTH")),
        "groups": (resnet.get("NUM_GROUPS", 1), resnet.name("NUM_GROUPS")),
        "trunk norm": (_NORMS[norm], resnet.name("NORM")),
        "deformable stages": (deformable_stages, resnet.name("DEFORM_ON_PER_STAGE")),
    }
    own = {"stride_in_1x1": resnet.get("STRIDE_IN_1X1", True), "dilated": is_dilated}
    settings.read(own | {"norm_groups": 32, "pyramid_norm_groups": 32}, "backbone")
    settings.read({"epsilon": 1e-5, "frozen_norms": norm == "FrozenBN"})
    resnet.ignore("WIDTH_PER_GROUP", "RES2_OUT_CHANNELS", "DEFORM_*")


def _read_input(model: ConfigNode, image: ConfigNode, settings: ImportSettings) -> None:
    is_bgr = image.require("FORMAT", "BGR", "RGB", "L") == "BGR"
    to_rgb = slice(None, None, -1 if is_bgr else 1)
    sides = [
        ("preprocessing.short_side", "MIN_SIZE_TEST", 800),
        ("preprocessing.long_side", "MAX_SIZE_TEST", 1333),
    ]
    if image.raw("MIN_SIZE_TEST") == 0:
        settings.keep_image_size(image.name("MIN_SIZE_TEST"))
        del sides[0]
    for ours, key, default in sides:
        with overridable_by_flags(settings, ours):
            settings.read({ours: image.get(key, default, PositiveInt)})
    for ours, key, defaults in (
        ("preprocessing.mean", "PIXEL_MEAN", [103.53, 116.28, 123.675]),
        ("preprocessing.std", "PIXEL_STD", [1.0, 1.0, 1.0]),
    ):
        with overridable_by_flags(settings, ours):
            settings.read({ours: model.get(key, defaults, NonEmptyFloats)[to_rgb]})
    settings.read({"bgr": is_bgr})
    image.ignore(*_TRAINING_ONLY_KEYS, "RANDOM_FLIP", "CROP", "MASK_FORMAT")


def _read_anchors(anchors: ConfigNode, levels: int, settings: ImportSettings) -> None:
    def for_each_level(key: str, default: list[list[float]]) -> list[Any]:
        kind = Annotated[list[NonEmptyFloats], Field(min_length=1)] | NonEmptyFloats
        lists: list[Any] = anchors.get(key, default, kind)
        lists = lists if isinstance(lists[0], list) else [lists]
        return lists * levels if len(lists) == 1 else lists

    anchors.require("NAME", "DefaultAnchorGenerator", cause="any other kind of anchor or box")
    anchors.require("OFFSET", 0)
    for ours, key, lists in (
        ("proposals.anchor_sizes", "SIZES", [[32.0, 64, 128, 256, 512]]),
        ("proposals.anchor_ratios", "ASPECT_RATIOS", [[0.5, 1, 2]]),
    ):
        with overridable_by_flags(settings, ours):
            settings.read({ours: for_each_level(key, lists)})
    anchors.ignore("ANGLES")


def _read_retinanet(model: ConfigNode, maps: list[str], settings: ImportSettings) -> None:
    head = model.child("RETINANET")
    _require_features(head, _RETINANET_MAPS, maps)
    head.require("NORM", "", "GN", cause="a batch normalisation for each level")
    with overridable_by_flags(settings, "proposals.pre_nms_top_n"):
        settings.read({"pre_nms_top_n": head.get("TOPK_CANDIDATES_TEST", 1000, Count)}, "proposals")
    weights = head.get("BBOX_REG_WEIGHTS", (1, 1, 1, 1), DeltaWeights)
    settings.read({"proposal_delta_weights": weights})
    settings.read({"head.norm_groups": 32, "proposals.min_side": 0})
    _read_thresholds(head, settings)
    head.ignore(*_TRAINING_ONLY_KEYS, "NUM_CONVS", "PRIOR_PROB")
    model.ignore("PROPOSAL_GENERATOR", "RPN", "ROI_*", "MASK_ON", "KEYPOINT_ON")


def _require_features(part: ConfigNode, default: list[str], *allowed: list[str]) -> list[str]:
    """The maps that a part reads, which must be one of the allowed lists."""
    features = part.get("IN_FEATURES", default, NonEmptyNames)
    if features not in allowed:
        raise UnsupportedSettingError(part.name("IN_FEATURES"), features)
    return features


def _read_thresholds(head: ConfigNode, settings: ImportSettings) -> None:
    thresholds = {
        "min_score": head.get("SCORE_THRESH_TEST", 0.05),
        "iou_threshold": head.get("NMS_THRESH_TEST", 0.5),
    }
    settings.read(thresholds, "thresholds")
    settings.expected["classes"] = head.get("NUM_CLASSES", 80), head.name("NUM_CLASSES")


def _read_proposals(model: ConfigNode, maps: list[str], settings: ImportSettings) -> None:
    generator, rpn = map(model.child, ("PROPOSAL_GENERATOR", "RPN"))
    generator.require("NAME", "RPN")
    rpn.require("HEAD_NAME", "StandardRPNHead")
    _require_features(rpn, ["res4"], maps)
    for ours, key, count in (
        ("proposals.pre_nms_top_n", "PRE_NMS_TOPK_TEST", 6000),
        ("proposals.post_nms_top_n", "POST_NMS_TOPK_TEST", 1000),
    ):
        with overridable_by_flags(settings, ours):
            settings.read({ours: rpn.get(key, count, Count)})
    proposals = {
        "iou_threshold": rpn.get("NMS_THRESH", 0.7),
        "min_score": 0,
        "min_side": generator.get("MIN_SIZE", 0.0),
    }
    settings.read(proposals, "proposals")
    settings.read(
        {"proposal_delta_weights": rpn.get("BBOX_REG_WEIGHTS", (1, 1, 1, 1), DeltaWeights)}
    )
    rpn.ignore(*_TRAINING_ONLY_KEYS, "BOUNDARY_THRESH", "CONV_DIMS")


def _read_box_head(model: ConfigNode, maps: list[str], settings: ImportSettings) -> int:
    """Returns the number of levels that all the heads pool from."""
    heads, box, cascade = map(model.child, ("ROI_HEADS", "ROI_BOX_HEAD", "ROI_BOX_CASCADE_HEAD"))
    # PointRend's first version had heads of its own, whose boxes are the standard ones.
    name = heads.require(
        "NAME", "Res5ROIHeads", "StandardROIHeads", "CascadeROIHeads", "PointRendROIHeads"
    )
    finest_first = (maps[:count] for count in range(1, len(maps) + 1))
    levels = len(_require_features(heads, ["res4"], *finest_first))
    if has_res5 := name == "Res5ROIHeads":
        box.ignore("NAME")
        settings.read(_pooling(box, levels), "mask_head")  # the masks share its features
    else:
        box.require("NAME", "FastRCNNConvFCHead")
    if box.get("USE_SIGMOID_CE", False):
        settings.read({"scoring": "sigmoid"}, "roi_head")
    box.require("NORM", *_NORMS)

    weights = [box.get("BBOX_REG_WEIGHTS", DELTA_WEIGHTS[0], DeltaWeights)]
    if name == "CascadeROIHeads":
        weights = cascade.get("BBOX_REG_WEIGHTS", list(DELTA_WEIGHTS), _NonEmptyDeltaWeights)
    own = {"delta_weights": weights[0], "later_delta_weights": weights[1:]}
    settings.read(_pooling(box, levels) | own, "roi_head")
    _read_thresholds(heads, settings)
    settings.expected |= {
        "res5 head": (has_res5, heads.name("NAME")),
        "stages": (len(weights), heads.name("NAME")),
        "bins": (box.get("POOLER_RESOLUTION", 14), box.name("POOLER_RESOLUTION")),
    }
    heads.ignore(*_TRAINING_ONLY_KEYS, "PROPOSAL_APPEND_GT")
    box.ignore(
        *_TRAINING_ONLY_KEYS, "TRAIN_ON_PRED_BOXES", "NUM_*", "*_DIM", "CLS_AGNOSTIC_BBOX_REG"
    )
    cascade.ignore("IOUS", "BBOX_REG_WEIGHTS")
    return levels


def _read_instance_heads(model: ConfigNode, levels: int, settings: ImportSettings) -> None:
    for output, kind, usual_name in (
        ("masks", "MASK", "MaskRCNNConvUpsampleHead"),
        ("keypoints", "KEYPOINT", "KRCNNConvDeconvUpsampleHead"),
    ):
        switch, head = f"{kind}_ON", model.child(f"ROI_{kind}_HEAD")
        if model.get(switch, False):
            settings.expected[output] = True, model.name(switch)
        else:
            settings.disabled_heads[output] = f"{model.name(switch)} is off"
        with optional_head(settings, output):
            head.require("NAME", usual_name)
            head.require("NORM", *_NORMS)
            settings.read(_pooling(head, levels), f"{kind.lower()}_head")
        head.ignore(
            *_TRAINING_ONLY_KEYS, "NUM_*", "CONV_DIM*", "CLS_AGNOSTIC_MASK", "MIN_KEYPOINTS_*"
        )
    settings.read({"threshold": 0.5}, "mask_head")


def _pooling(head: ConfigNode, levels: int) -> dict[str, Any]:
    return {
        "levels": levels,
        "canonical_scale": 224,
        "bins": head.get("POOLER_RESOLUTION", 14),
        "sampling_ratio": head.get("POOLER_SAMPLING_RATIO", 0),
        "aligned": head.require("POOLER_TYPE", "ROIAlignV2", "ROIAlign") == "ROIAlignV2",
        "norm_groups": 32,
    }
