"""Works out a `model.json` from the weights' shapes and the settings, and guesses the rest."""

import math
from collections.abc import Sequence
from typing import Any

from roiserve.convert.importers.rcnn.assembly.backbone import infer_norm_groups, takes_grey
from roiserve.convert.importers.rcnn.description import FIRST_STAGE, Description, Weights
from roiserve.convert.importers.rcnn.settings import DELTA_WEIGHTS, ImportSettings
from roiserve.core.errors import ModelError
from roiserve.models.backbones.registry import output_maps
from roiserve.spec import NEWEST_FORMAT_VERSION, BackboneSpec, RcnnSpec
from roiserve.spec.conventions import CONVENTIONS

_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_SIZES, _RATIOS = (32, 64, 128, 256, 512), (0.5, 1, 2)
_LOWEST_SCORE = 1e-6  # a score of zero marks padding


def infer_spec(description: Description, backbone: BackboneSpec) -> RcnnSpec:
    """Raises `ModelError` if a weight is missing, and pydantic's error if a setting is invalid."""
    origin, weights, settings, labels = description
    maps = output_maps(backbone)
    usual_pooling = {
        "levels": len({level.stride for level in maps[:-1]}),  # the last one only proposes
        "canonical_scale": 224,
        "sampling_ratio": 0,
        "aligned": CONVENTIONS[origin].aligned,
    }
    thresholds = settings.get_section(
        "thresholds", min_score=0.05, iou_threshold=0.5, max_boxes=100
    )
    fields = {
        "format_version": NEWEST_FORMAT_VERSION,
        "family": "faster-rcnn-fpn",
        "origin": origin,
        "labels": labels.names,
        "category_ids": labels.category_ids,
        "preprocessing": _preprocessing(description, takes_grey(backbone, weights)),
        "backbone": backbone,
        "proposals": _rpn(weights, settings, len(maps)),
        "roi_head": _box_head(description, usual_pooling, backbone.channels),
        "thresholds": thresholds | {"min_score": thresholds["min_score"] or _LOWEST_SCORE},
    }
    if weights.count("masks.predictors"):
        fields["mask_head"] = _mask_head(weights, settings, usual_pooling)
    if weights.shapes_in("keypoints"):
        fields["keypoint_head"] = _keypoint_head(weights, settings, usual_pooling)
    return RcnnSpec.model_validate(fields)


def _preprocessing(description: Description, is_grey: bool) -> dict[str, Any]:
    channels = 1 if is_grey else 3
    fields = description.settings.get_section(
        "preprocessing",
        short_side=800,
        long_side=1333,
        canvas_step=32,
        mean=_MEAN[:channels],
        std=_STD[:channels],
    )
    for name in ("mean", "std"):
        if is_grey and len(set(fields[name])) > 1:
            raise ModelError(f"it takes grey images, so its {name} must be one number")
        if len(set(fields[name])) == 1:
            fields[name] = [fields[name][0]] * 3
    return fields | {"reduced_decoding": False, "resizing": description.origin}


def _rpn(weights: Weights, settings: ImportSettings, levels: int) -> dict[str, Any]:
    fields = settings.get_section(
        "proposals",
        anchor_sizes=_SIZES,
        anchor_ratios=_RATIOS,
        pre_nms_top_n=1000,
        post_nms_top_n=1000,
        iou_threshold=0.7,
        min_score=0,
        min_side=0,
    )
    anchors = weights.shape("proposals.objectness.weight", rank=4)[0]
    fields |= _anchors(fields["anchor_sizes"], fields["anchor_ratios"], anchors, levels)
    return fields | {"convolutions": weights.count("proposals.hidden")}


def _anchors(sizes: Any, ratios: Any, anchors: int, levels: int) -> dict[str, Any]:
    """Makes a list for each level of both, unless they have that form already.

    Plain sizes are shared out among the levels in order, or else every level has them all.
    """
    if not isinstance(ratios[0], Sequence):
        ratios = [ratios] * levels
    share = anchors // len(ratios[0])
    if not isinstance(sizes[0], Sequence):
        if len(sizes) == share * levels:
            sizes = [sizes[level * share : (level + 1) * share] for level in range(levels)]
        else:
            sizes = [sizes] * levels
    if len(sizes[0]) * len(ratios[0]) != anchors:
        raise ModelError(
            f"it has {anchors} anchors a cell on each of {levels} levels, which {len(sizes[0])} "
            f"sizes and {len(ratios[0])} ratios do not make. Pass its --anchor-sizes and "
            f"--anchor-ratios."
        )
    return {"anchor_sizes": sizes, "anchor_ratios": ratios}


def _pooling(settings: ImportSettings, head: str, usual: dict[str, Any]) -> dict[str, Any]:
    return settings.get_section(head, **usual) | {
        # Only a live model can change these two.
        "canonical_level": settings.get_if_set(f"{head}.canonical_level", 4),
        "first_level": settings.get_if_set(f"{head}.first_level", 0),
    }


def _widths(weights: Weights, prefix: str, rank: int) -> list[int]:
    """The output channels of a numbered list of layers."""
    return [weights.shape(f"{prefix}.{i}.weight", rank)[0] for i in range(weights.count(prefix))]


def _box_head(
    description: Description, usual_pooling: dict[str, Any], channels: int
) -> dict[str, Any]:
    _, weights, settings, labels = description
    convolutions = _widths(weights, f"{FIRST_STAGE}.convolutions", rank=4)
    hidden = _widths(weights, f"{FIRST_STAGE}.hidden", rank=2)
    if not hidden:
        raise ModelError("its box head has no fully connected layer")
    inputs = weights.shape(f"{FIRST_STAGE}.hidden.0.weight", rank=2)[1]
    first_conv = f"{FIRST_STAGE}.convolutions.0"
    fields: dict[str, Any] = _pooling(settings, "roi_head", usual_pooling) | {
        "bins": math.isqrt(inputs // (convolutions[-1] if convolutions else channels)),
        "convolutions": len(convolutions),
        "convolution_width": convolutions[0] if convolutions else channels,
        "norm_groups": infer_norm_groups(weights, settings, first_conv, "roi_head.norm_groups"),
        "hidden_widths": hidden,
        "delta_weights": settings.use("roi_head.delta_weights", DELTA_WEIGHTS[0]),
        "unused_classes": weights.class_count - len(labels.names),
    }
    if (stages := weights.count("roi_head.stages")) > 1:
        fields |= settings.get_section("roi_head", later_delta_weights=DELTA_WEIGHTS[1:stages])
        if len(fields["later_delta_weights"]) != stages - 1:
            raise ModelError(f"it is a cascade of {stages} stages, so it needs its configuration")
    return fields


def _instance_layers(
    weights: Weights, settings: ImportSettings, head: str, predictor: str
) -> dict[str, Any]:
    first_conv = f"{predictor}.convolutions.0"
    return {
        "bins": settings.use(f"{head}.bins", 14),
        "widths": _widths(weights, f"{predictor}.convolutions", rank=4),
        "norm_groups": infer_norm_groups(weights, settings, first_conv, f"{head}.norm_groups"),
    }


def _mask_head(
    weights: Weights, settings: ImportSettings, usual_pooling: dict[str, Any]
) -> dict[str, Any]:
    return {
        **_pooling(settings, "mask_head", usual_pooling),
        **_instance_layers(weights, settings, "mask_head", "masks.predictors.0"),
        "upsampled_width": weights.shape("masks.predictors.0.upsample.weight", rank=4)[1],
        "predictors": weights.count("masks.predictors"),
        "threshold": settings.use("mask_head.threshold", 0.5),
    }


def _keypoint_head(
    weights: Weights, settings: ImportSettings, usual_pooling: dict[str, Any]
) -> dict[str, Any]:
    return {
        **_pooling(settings, "keypoint_head", usual_pooling),
        **_instance_layers(weights, settings, "keypoint_head", "keypoints.predictor"),
        "keypoints": weights.shape("keypoints.predictor.upsample.weight", rank=4)[1],
    }
