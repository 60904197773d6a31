"""The settings of an MMDetection model, of version 2 or 3.

Every key of the model is honoured, known to change nothing, or refused by its name.
"""

from typing import Any

from pydantic import PositiveFloat, PositiveInt, conlist

from roiserve.convert.importers.rcnn.configs.mmdetection_backbone import read_backbone_and_neck
from roiserve.convert.importers.rcnn.configs.mmdetection_input import read_input
from roiserve.convert.importers.rcnn.configs.mmdetection_parts import (
    INJECTED_KEYS,
    class_name,
    read_delta_weights,
    read_head_convolutions,
    read_nms,
    read_thresholds,
    require_type,
)
from roiserve.convert.importers.rcnn.configs.mmdetection_roi_heads import read_roi_heads
from roiserve.convert.importers.rcnn.configs.node import (
    ConfigNode,
    exportable_backbone,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.refusals import UnsupportedModelError
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import ModelError
from roiserve.spec.common import Count

SMALLEST_SIDE = 1e-9
"""What a `min_bbox_size` of 0 comes to, since a box must be larger than that."""
_USUAL_STRIDES = [4, 8, 16, 32, 64]
_RCNNS = ("FasterRCNN", "MaskRCNN", "CascadeRCNN", "TwoStageDetector", "MaskScoringRCNN")
_RETINANETS = ("RetinaNet", "SingleStageDetector")
_RETINANET_HEADS = ("RetinaHead", "PISARetinaHead", "FreeAnchorRetinaHead")  # alike but in training
_SEMI_SUPERVISED = ("SoftTeacher", "SemiBaseDetector")
_LAST_WITH_NMS_POST = (2, 9)
_PositiveNumbers: Any = conlist(PositiveFloat, min_length=1)
_Strides: Any = conlist(PositiveInt, min_length=1)


def read_mmdetection(values: dict[str, Any], settings: ImportSettings) -> None:
    """Adds to `settings`, or raises `ModelError` for a setting that cannot be honoured."""
    root = ConfigNode(values)
    if "model" not in root:
        raise ModelError("its configuration has no model")
    model, preprocessor = _detector(root.child("model"), settings)
    is_retinanet = require_type(model, *_RCNNS, *_RETINANETS, part="detector") in _RETINANETS
    if "type" in model:
        settings.expected["detector"] = "RetinaNet" if is_retinanet else "R-CNN", model.name("type")
    if "bbox_roi_extractor" in model or "anchor_scales" in ConfigNode(model.raw("rpn_head") or {}):
        raise UnsupportedModelError(
            "its configuration has MMDetection 1's layout, which does not say whether the weights "
            "use that version's box arithmetic"
        )
    test = (model if "test_cfg" in model else root).child("test_cfg")  # before 2.8 it stood alone
    if test.raw("type") == "TestLoop":
        test = ConfigNode({})

    _read_backbone(model, settings)
    if is_retinanet:
        _read_retinanet_head(model.child("bbox_head"), test, settings)
    else:
        strides = _read_proposals(model.child("rpn_head"), test.child("rpn"), settings)
        read_roi_heads(model.child("roi_head"), test.child("rcnn"), strides, settings)
        if "type" in model:  # version 2, which has no preprocessor, keeps the masks' scores apart
            settings.read({"mask_scoring": "data" not in root or "type" in preprocessor})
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


def _read_backbone(model: ConfigNode, settings: ImportSettings) -> None:
    # These have a node of their own, so that a key which is not read counts against the backbone.
    keys = [key for key in ("backbone", "neck") if model.raw(key)]
    parts = ConfigNode({key: model.raw(key) for key in keys}, model.path)
    if settings.exports_backbone:
        settings.read({"epsilon": 1e-5})
        return
    with exportable_backbone():
        read_backbone_and_neck(parts, settings)
        parts.require_all_read()


def _read_proposals(rpn: ConfigNode, test: ConfigNode, settings: ImportSettings) -> list[int]:
    """Returns the strides of the maps."""
    require_type(rpn, "RPNHead", part="proposal network")
    loss = rpn.child("loss_cls")
    loss.require("use_sigmoid", True, cause="a softmax in the proposal network")
    loss.ignore("*")
    strides = _read_anchors(rpn, settings)
    rpn.ignore("in_channels", "feat_channels", "num_convs", "num_classes")
    rpn.ignore("loss_bbox", "reg_decoded_bbox", *INJECTED_KEYS)

    test.require("nms_across_levels", False)
    for ours, key in (
        ("proposals.pre_nms_top_n", "nms_pre"),
        ("proposals.post_nms_top_n", _key_of_post_nms(test, settings.peek("mmdet_version"))),
    ):
        if key in test:
            with overridable_by_flags(settings, ours):
                settings.read({ours: test.get(key, 0, Count)})
    own = read_nms(test)[1] | {"min_score": 0, "min_side": max(0, test.get("min_bbox_size", 0.0))}
    if "nms_thr" in test:
        own["iou_threshold"] = test.get("nms_thr", 0.7)
    settings.read(own, "proposals")
    return strides


def _read_retinanet_head(head: ConfigNode, test: ConfigNode, settings: ImportSettings) -> None:
    require_type(head, *_RETINANET_HEADS, part="head")
    loss = head.child("loss_cls")
    loss.require("use_sigmoid", True, cause="a softmax in RetinaNet's head")
    loss.ignore("*")
    _read_anchors(head, settings)
    read_head_convolutions(head, "head", settings)
    if "num_classes" in head:
        settings.expected["classes"] = head.get("num_classes", 80), head.name("num_classes")
    head.ignore("*_channels", "stacked_convs", "loss_bbox", "reg_decoded_bbox", *INJECTED_KEYS)
    head.ignore("pre_anchor_topk", "bbox_thr", "gamma", "alpha")  # FreeAnchor's, for training

    if "nms_pre" in test:
        with overridable_by_flags(settings, "proposals.pre_nms_top_n"):
            settings.read({"pre_nms_top_n": test.get("nms_pre", 0, Count)}, "proposals")
        drops_empty_boxes = test.require("min_bbox_size", -1, 0) == 0
        settings.read({"min_side": SMALLEST_SIDE if drops_empty_boxes else 0}, "proposals")
    read_thresholds(test, settings)


def _key_of_post_nms(test: ConfigNode, version: tuple[int, int] | None) -> str:
    """Up to 2.9, `nms_post` limits the proposals, and `max_num` does nothing. Then they swap."""
    is_old = version <= _LAST_WITH_NMS_POST if version else "max_per_img" not in test
    if is_old and "nms" not in test:  # that came with 2.10, so it marks a newer file
        return test.first_alias("nms_post", "max_per_img", "max_num")
    test.ignore("nms_post")
    return test.first_alias("max_per_img", "max_num")


def _read_anchors(head: ConfigNode, settings: ImportSettings) -> list[int]:
    """Reads a head's anchors and its deltas' weights, and returns the strides of its maps."""
    settings.read({"proposal_delta_weights": read_delta_weights(head, (1, 1, 1, 1))})
    if "anchor_generator" not in head:
        return _USUAL_STRIDES
    generator = head.child("anchor_generator")
    require_type(generator, "AnchorGenerator", part="anchor")
    strides: list[int] = generator.get("strides", _USUAL_STRIDES, _Strides)
    settings.expected["strides"] = strides, generator.name("strides")
    generator.require("scale_major", True)
    generator.require("centers", None)
    generator.require("center_offset", 0)
    generator.ignore(
        "use_box_type", "base_sizes", "scales", "octave_base_scale", "scales_per_octave"
    )
    with overridable_by_flags(settings, "proposals.anchor_sizes"):
        settings.read({"anchor_sizes": _anchor_sizes(generator, strides)}, "proposals")
    with overridable_by_flags(settings, "proposals.anchor_ratios"):
        ratios: list[float] = generator.get("ratios", [], _PositiveNumbers)
        settings.read({"anchor_ratios": [ratios] * len(strides)}, "proposals")
    return strides


def _anchor_sizes(generator: ConfigNode, strides: list[int]) -> list[list[float]]:
    bases = generator.get("base_sizes", None, _PositiveNumbers | None) or strides
    if "scales" in generator:
        scales: list[float] = generator.get("scales", [], _PositiveNumbers)
    else:
        first = generator.get("octave_base_scale", 4.0)
        count = generator.get("scales_per_octave", 1, Count)
        scales = [first * 2 ** (index / count) for index in range(count)]
    return [[base * scale for scale in scales] for base in bases]
