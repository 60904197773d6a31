"""Works out the sections of an R-CNN's `model.json` for its box, mask and keypoint heads."""

import math
from typing import Any

from roiserve.convert.importers.rcnn.assembly.backbone import infer_norm_groups
from roiserve.convert.importers.rcnn.description import FIRST_STAGE, Description, Weights
from roiserve.convert.importers.rcnn.refusals import RefusalError
from roiserve.convert.importers.rcnn.settings import DELTA_WEIGHTS, ImportSettings
from roiserve.core.errors import ModelError
from roiserve.models.backbones.registry import output_maps
from roiserve.spec import BackboneSpec
from roiserve.spec.backbone import NO_NECK
from roiserve.spec.conventions import CONVENTIONS


def infer_roi_heads(description: Description, backbone: BackboneSpec) -> dict[str, Any]:
    origin, weights, settings, _ = description
    maps = output_maps(backbone)
    extra_levels = 0 if backbone.neck == NO_NECK else backbone.extra_levels.count
    usual_pooling = {
        "levels": len({level.stride for level in maps[: len(maps) - extra_levels]}),
        "canonical_scale": 224,
        "sampling_ratio": 0,
        "aligned": CONVENTIONS[origin].aligned,
    }
    fields = {"roi_head": _box_head(description, usual_pooling, backbone.channels)}
    if weights.count("masks.predictors"):
        fields["mask_head"] = _mask_head(weights, settings, usual_pooling)
    if weights.shapes_in("keypoints"):
        fields["keypoint_head"] = _keypoint_head(weights, settings, usual_pooling)
    return fields


def _pooling(settings: ImportSettings, head: str, usual: dict[str, Any]) -> dict[str, Any]:
    return settings.get_section(head, **usual) | {
        # Only a live model can change these two.
        "canonical_level": settings.get_if_set(f"{head}.canonical_level", 4),
        "first_level": settings.get_if_set(f"{head}.first_level", 0),
    }


def _box_head(
    description: Description, usual_pooling: dict[str, Any], channels: int
) -> dict[str, Any]:
    _, weights, settings, labels = description
    convolutions = weights.widths(f"{FIRST_STAGE}.convolutions", rank=4)
    hidden = weights.widths(f"{FIRST_STAGE}.hidden", rank=2)
    has_res5 = bool(weights.count(f"{FIRST_STAGE}.res5"))
    if has_res5:
        bins = settings.use("roi_head.bins", 14)
    elif hidden:
        inputs = weights.shape(f"{FIRST_STAGE}.hidden.0.weight", rank=2)[1]
        bins = math.isqrt(inputs // (convolutions[-1] if convolutions else channels))
    else:
        raise ModelError("its box head has no fully connected layer")
    stages = weights.count("roi_head.stages")
    delta_layers = (f"roi_head.stages.{stage}.deltas.weight" for stage in range(stages))
    first_conv = f"{FIRST_STAGE}.convolutions.0"
    fields: dict[str, Any] = _pooling(settings, "roi_head", usual_pooling) | {
        "bins": bins,
        "convolutions": len(convolutions),
        "convolution_width": convolutions[0] if convolutions else channels,
        "norm_groups": infer_norm_groups(weights, settings, first_conv, "roi_head.norm_groups"),
        "hidden_widths": hidden,
        "delta_weights": settings.use("roi_head.delta_weights", DELTA_WEIGHTS[0]),
        "unused_classes": weights.class_count - len(labels.names),
        "res5": has_res5,
        "scoring": settings.get_if_set("roi_head.scoring", "softmax"),
        "unit_features": settings.get_if_set("roi_head.unit_features", False),
        "shared_deltas": all(weights.shape(layer, rank=2)[0] == 4 for layer in delta_layers),
        "deformable_pooling": _deformable_pooling(weights),
    }
    if stages > 1:
        fields |= settings.get_section("roi_head", later_delta_weights=DELTA_WEIGHTS[1:stages])
        if len(fields["later_delta_weights"]) != stages - 1:
            raise RefusalError(
                f"it is a cascade of {stages} stages, so it needs its configuration",
                "Name that file after the checkpoint.",
            )
    return fields


def _deformable_pooling(weights: Weights) -> dict[str, Any] | None:
    pool = f"{FIRST_STAGE}.pool"
    if not weights.count(f"{pool}.offsets"):
        return None
    return {
        "width": weights.shape(f"{pool}.offsets.0.0.weight", rank=2)[0],
        "modulated": bool(weights.count(f"{pool}.modulation")),
    }


def _instance_layers(
    weights: Weights, settings: ImportSettings, head: str, predictor: str
) -> dict[str, Any]:
    first_conv = f"{predictor}.convolutions.0"
    return {
        "bins": settings.use(f"{head}.bins", 14),
        "widths": weights.widths(f"{predictor}.convolutions", rank=4),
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
        "unit_features": settings.get_if_set("mask_head.unit_features", False),
        "scoring": _mask_scoring(weights),
    }


def _mask_scoring(weights: Weights) -> dict[str, Any] | None:
    if not weights.shapes_in("mask_scoring"):
        return None
    return {
        "widths": weights.widths("mask_scoring.predictor.convolutions", rank=4),
        "hidden_widths": weights.widths("mask_scoring.predictor.hidden", rank=2),
    }


def _keypoint_head(
    weights: Weights, settings: ImportSettings, usual_pooling: dict[str, Any]
) -> dict[str, Any]:
    return {
        **_pooling(settings, "keypoint_head", usual_pooling),
        **_instance_layers(weights, settings, "keypoint_head", "keypoints.predictor"),
        "keypoints": weights.shape("keypoints.predictor.upsample.weight", rank=4)[1],
    }
