"""Detectron2's settings. A key that a file leaves out has Detectron2's own default."""

import re
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from roiserve.convert.importers.rcnn.configs.node import (
    ConfigNode,
    NonEmptyFloats,
    UnsupportedSettingError,
    optional_head,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.settings import DELTA_WEIGHTS, ImportSettings
from roiserve.core.errors import ModelError
from roiserve.spec.coco import COCO_NAMES
from roiserve.spec.common import Count
from roiserve.spec.imported import DeltaWeights

_STAGES, _LEVELS = ["res2", "res3", "res4", "res5"], ["p2", "p3", "p4", "p5", "p6"]
_BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_NORMS = {"": "no norm", "GN": "GroupNorm"} | dict.fromkeys(_BATCH_NORMS, "BatchNorm")
_OTHER_MODELS = {
    "RetinaNet": "RetinaNet",
    "PanopticFPN": "panoptic segmentation",
    "SemanticSegmentor": "semantic segmentation",
    "ProposalNetwork": "a proposal network with no box head",
}
_TRAINING_ONLY_KEYS = (
    *("*_TRAIN", "*_TRAIN_*", "*LOSS*", "IOU_*", "IOUS", "BATCH_SIZE_PER_IMAGE"),
    *("POSITIVE_FRACTION", "SMOOTH_L1_BETA"),
)
# No model with a pyramid can be built from Detectron2's defaults for these.
_REQUIRED_KEYS = {
    "BACKBONE": ["NAME"],
    "FPN": ["IN_FEATURES"],
    "RPN": ["IN_FEATURES"],
    "ROI_HEADS": ["NAME", "IN_FEATURES"],
    "ROI_BOX_HEAD": ["NAME"],
}
_NO_PYRAMID = "a backbone with no feature pyramid (C4 or DC5)"
_BUILT_IN_DATASETS = {
    r"coco_20\d\d_(train|val|minival|valminusminival)(_100)?": COCO_NAMES,
    r"keypoints_coco_20\d\d_\w+": COCO_NAMES[:1],
}
_NonEmptyDeltaWeights = Annotated[list[DeltaWeights], Field(min_length=1)]


def read_detectron2(values: dict[str, Any], settings: ImportSettings) -> None:
    """Adds to `settings`, or raises `ModelError` for a setting that cannot be honoured."""
    root = ConfigNode(values)
    if not any(str(key).isupper() for key in values):
        raise ModelError(
            "its configuration has no MODEL section. Detectron2's LazyConfig files cannot be read, "
            "so import without one, and pass its settings as flags."
        )
    model, image, test = root.child("MODEL"), root.child("INPUT"), root.child("TEST")
    architecture = model.raw("META_ARCHITECTURE")
    model.require(
        "META_ARCHITECTURE", "GeneralizedRCNN", cause=_OTHER_MODELS.get(str(architecture), "")
    )
    model.require("LOAD_PROPOSALS", False, cause="Fast R-CNN, whose proposals come from a file,")
    _require_complete_config(model)
    _read_backbone(model, settings)
    _read_input(model, image, settings)
    _read_proposals(model, settings)
    levels = _read_box_head(model, settings)
    _read_instance_heads(model, levels, settings)
    settings.read({"max_boxes": test.get("DETECTIONS_PER_IMAGE", 100)}, "thresholds")
    _read_class_names(root.child("DATASETS"), settings)

    augmentation = test.child("AUG")
    if augmentation.get("ENABLED", False):
        settings.warnings.append("TEST.AUG is left out, as it is in Detectron2's DefaultPredictor")
    augmentation.ignore("*")
    test.ignore("EXPECTED_RESULTS", "EVAL_PERIOD", "KEYPOINT_OKS_SIGMAS", "PRECISE_BN")
    model.ignore("DEVICE", "WEIGHTS", "RETINANET", "SEM_SEG_HEAD", "PANOPTIC_FPN")
    # Only the user's own code could read any other key, and the parts' names have ruled that out.
    if unknown := [name for part in (model, image, test) for name, _ in part.unread()]:
        listed = ", ".join(unknown)
        settings.warnings.append(f"these are not Detectron2's settings, and are not used: {listed}")


def _require_complete_config(model: ConfigNode) -> None:
    """Refuses a file of overrides, which the user's script lays over one of the zoo's."""
    parts = {name: ConfigNode(model.raw(name) or {}, model.name(name)) for name in _REQUIRED_KEYS}
    if (heads := parts["ROI_HEADS"]).raw("NAME") == "Res5ROIHeads":
        raise UnsupportedSettingError(heads.name("NAME"), "Res5ROIHeads", _NO_PYRAMID)
    if "res5" in str(heads.raw("IN_FEATURES")):
        raise UnsupportedSettingError(
            heads.name("IN_FEATURES"), heads.raw("IN_FEATURES"), _NO_PYRAMID
        )
    for name, keys in _REQUIRED_KEYS.items():
        if missing := [key for key in keys if key not in parts[name]]:
            raise ModelError(
                f"its configuration holds only overrides: {parts[name].name(missing[0])} is not "
                f"set. Name the file that your script loads first, in a line such as `_BASE_: "
                f"detectron2/configs/COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml`, or pass the "
                f"config.yaml that the trainer wrote."
            )


def _read_class_names(datasets: ConfigNode, settings: ImportSettings) -> None:
    """A configuration has no names, but Detectron2's own data sets have known ones."""
    trained_on = datasets.raw("TRAIN")
    if not trained_on or not isinstance(trained_on, list | tuple):
        return
    for pattern, names in _BUILT_IN_DATASETS.items():
        if all(re.fullmatch(pattern, str(one)) for one in trained_on):
            settings.class_names[f"from COCO, which {datasets.name('TRAIN')} names"] = names


def _read_backbone(model: ConfigNode, settings: ImportSettings) -> None:
    backbone, resnet, pyramid = map(model.child, ("BACKBONE", "RESNETS", "FPN"))
    name = backbone.get("NAME", "build_resnet_backbone")
    if name != "build_resnet_fpn_backbone":
        cause = _NO_PYRAMID if name == "build_resnet_backbone" else "its backbone"
        raise UnsupportedSettingError(backbone.name("NAME"), name, cause)
    resnet.require("DEFORM_ON_PER_STAGE", [False] * 4, cause="deformable convolution")
    resnet.require("RES5_DILATION", 1, cause="a dilated backbone")
    resnet.require("STEM_OUT_CHANNELS", 64)
    pyramid.require("IN_FEATURES", _STAGES)
    pyramid.require("FUSE_TYPE", "sum")
    norm = resnet.require("NORM", *_BATCH_NORMS, "GN")
    settings.expected |= {
        "trunk": (f"resnet{resnet.get('DEPTH', 50)}", resnet.name("DEPTH")),
        "groups": (resnet.get("NUM_GROUPS", 1), resnet.name("NUM_GROUPS")),
        "trunk norm": (_NORMS[norm], resnet.name("NORM")),
        "pyramid norm": (_NORMS[pyramid.require("NORM", *_NORMS)], pyramid.name("NORM")),
    }
    own = {"stride_in_1x1": resnet.get("STRIDE_IN_1X1", True)}
    settings.read(own | {"norm_groups": 32, "pyramid_norm_groups": 32}, "backbone")
    settings.read({"epsilon": 1e-5, "frozen_norms": norm == "FrozenBN"})
    backbone.ignore("FREEZE_AT")
    resnet.ignore("OUT_FEATURES", "WIDTH_PER_GROUP", "RES2_OUT_CHANNELS", "DEFORM_*")
    pyramid.ignore("OUT_CHANNELS")


def _read_input(model: ConfigNode, image: ConfigNode, settings: ImportSettings) -> None:
    is_bgr = image.require("FORMAT", "BGR", "RGB", "L") == "BGR"
    to_rgb = slice(None, None, -1 if is_bgr else 1)
    for ours, key, default in (
        ("preprocessing.short_side", "MIN_SIZE_TEST", 800),  # zero would not resize
        ("preprocessing.long_side", "MAX_SIZE_TEST", 1333),
    ):
        with overridable_by_flags(settings, ours):
            settings.read({ours: image.get(key, default, PositiveInt)})
    for ours, key, defaults in (
        ("preprocessing.mean", "PIXEL_MEAN", [103.53, 116.28, 123.675]),
        ("preprocessing.std", "PIXEL_STD", [1.0, 1.0, 1.0]),
    ):
        with overridable_by_flags(settings, ours):
            settings.read({ours: model.get(key, defaults, NonEmptyFloats)[to_rgb]})
    settings.read({"canvas_step": 32}, "preprocessing")
    settings.read({"bgr": is_bgr})
    image.ignore(*_TRAINING_ONLY_KEYS, "RANDOM_FLIP", "CROP", "MASK_FORMAT")


def _read_proposals(model: ConfigNode, settings: ImportSettings) -> None:
    generator, anchors, rpn = map(model.child, ("PROPOSAL_GENERATOR", "ANCHOR_GENERATOR", "RPN"))

    def for_each_level(key: str, default: list[list[float]]) -> list[Any]:
        kind = Annotated[list[NonEmptyFloats], Field(min_length=1)] | NonEmptyFloats
        lists: list[Any] = anchors.get(key, default, kind)
        lists = lists if isinstance(lists[0], list) else [lists]
        return lists * len(_LEVELS) if len(lists) == 1 else lists

    anchors.require("NAME", "DefaultAnchorGenerator", cause="any other kind of anchor or box")
    anchors.require("OFFSET", 0)
    generator.require("NAME", "RPN")
    rpn.require("HEAD_NAME", "StandardRPNHead")
    rpn.require("IN_FEATURES", _LEVELS)
    for ours, key, lists in (
        ("proposals.anchor_sizes", "SIZES", [[32.0, 64, 128, 256, 512]]),
        ("proposals.anchor_ratios", "ASPECT_RATIOS", [[0.5, 1, 2]]),
    ):
        with overridable_by_flags(settings, ours):
            settings.read({ours: for_each_level(key, lists)})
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
    anchors.ignore("ANGLES")
    rpn.ignore(*_TRAINING_ONLY_KEYS, "BOUNDARY_THRESH", "CONV_DIMS")


def _read_box_head(model: ConfigNode, settings: ImportSettings) -> int:
    """Returns the number of levels that all the heads pool from."""
    heads, box, cascade = map(model.child, ("ROI_HEADS", "ROI_BOX_HEAD", "ROI_BOX_CASCADE_HEAD"))
    # PointRend's first version had heads of its own, whose boxes are the standard ones.
    name = heads.require("NAME", "StandardROIHeads", "CascadeROIHeads", "PointRendROIHeads")
    levels = len(heads.require("IN_FEATURES", *(_LEVELS[:count] for count in (4, 1, 2, 3, 5))))
    box.require("NAME", "FastRCNNConvFCHead")
    box.require("USE_SIGMOID_CE", False, cause="a sigmoid in place of the box head's softmax")
    box.require("NORM", *_NORMS)

    weights = [box.get("BBOX_REG_WEIGHTS", DELTA_WEIGHTS[0], DeltaWeights)]
    if name == "CascadeROIHeads":
        weights = cascade.get("BBOX_REG_WEIGHTS", list(DELTA_WEIGHTS), _NonEmptyDeltaWeights)
    own = {"delta_weights": weights[0], "later_delta_weights": weights[1:]}
    settings.read(_pooling(box, levels) | own, "roi_head")
    thresholds = {
        "min_score": heads.get("SCORE_THRESH_TEST", 0.05),
        "iou_threshold": heads.get("NMS_THRESH_TEST", 0.5),
    }
    settings.read(thresholds, "thresholds")
    settings.expected |= {
        "classes": (heads.get("NUM_CLASSES", 80), heads.name("NUM_CLASSES")),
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
