"""Works out a `model.json` from the weights' shapes and the settings, and guesses the rest."""

from collections.abc import Sequence
from typing import Any

from roiserve.convert.importers.rcnn.assembly.backbone import infer_norm_groups, takes_grey
from roiserve.convert.importers.rcnn.assembly.infer_roi_heads import infer_roi_heads
from roiserve.convert.importers.rcnn.description import DENSE_HEAD, Description, Weights
from roiserve.convert.importers.rcnn.refusals import RefusalError
from roiserve.convert.importers.rcnn.settings import ImportSettings, octave_sizes
from roiserve.models.backbones.registry import output_maps
from roiserve.spec import NEWEST_FORMAT_VERSION, BackboneSpec, RcnnSpec, RetinaNetSpec

USUAL_INPUT: dict[str, Any] = {
    "short_side": 800,
    "long_side": 1333,
    "canvas_step": 32,
    "mean": (123.675, 116.28, 103.53),
    "std": (58.395, 57.12, 57.375),
}
_SIZES, _RATIOS = (32, 64, 128, 256, 512), (0.5, 1, 2)
_LOWEST_SCORE = 1e-6  # a score of zero marks padding


def infer_spec(description: Description, backbone: BackboneSpec) -> RcnnSpec | RetinaNetSpec:
    """Raises `ModelError` if a weight is missing, and pydantic's error if a setting is invalid."""
    origin, weights, settings, labels = description
    levels = len(output_maps(backbone))
    fields = {
        "format_version": NEWEST_FORMAT_VERSION,
        "origin": origin,
        "labels": labels.names,
        "category_ids": labels.category_ids,
        "preprocessing": _preprocessing(description, takes_grey(backbone, weights)),
        "backbone": backbone,
        **_suppression(weights, settings),
    }
    if weights.is_retinanet:
        return RetinaNetSpec.model_validate(fields | _retinanet(weights, settings, levels))
    fields |= {"family": "faster-rcnn-fpn", "proposals": _rpn(weights, settings, levels)}
    return RcnnSpec.model_validate(fields | infer_roi_heads(description, backbone))


def _suppression(weights: Weights, settings: ImportSettings) -> dict[str, Any]:
    thresholds = settings.get_section(
        "thresholds", min_score=0.05, iou_threshold=0.5, max_boxes=100
    )
    min_score = thresholds["min_score"] = thresholds["min_score"] or _LOWEST_SCORE
    fields: dict[str, Any] = {"thresholds": thresholds}
    is_soft = settings.peek("soft_nms.sigma") is not None
    if is_soft:
        fields["soft_nms"] = settings.get_section("soft_nms", sigma=0)
    if is_soft or weights.shapes_in("mask_scoring"):  # then scores fall after that threshold
        fields["min_candidate_score"] = min_score
        settings.used["min_candidate_score"] = settings.used.pop("thresholds.min_score")
        thresholds["min_score"] = settings.peek("soft_nms.min_score") or _LOWEST_SCORE
    return fields


def _preprocessing(description: Description, is_grey: bool) -> dict[str, Any]:
    grey = {name: USUAL_INPUT[name][:1] for name in ("mean", "std") if is_grey}
    fields = description.settings.get_section("preprocessing", **USUAL_INPUT | grey)
    for name in ("mean", "std"):
        if is_grey and len(set(fields[name])) > 1:
            raise RefusalError(
                f"it takes grey images, so its {name} must be one number", f"Pass it as --{name}."
            )
        if len(set(fields[name])) == 1:
            fields[name] = [fields[name][0]] * 3
    fields["resizes"] = description.settings.get_if_set("preprocessing.resizes", True)
    return fields | {"reduced_decoding": False, "resizing": description.origin}


def _rpn(weights: Weights, settings: ImportSettings, levels: int) -> dict[str, Any]:
    fields = settings.get_section(
        "proposals",
        anchor_sizes=_SIZES,
        anchor_ratios=_RATIOS,
        pre_nms_top_n=1000 if levels > 1 else 6000,
        post_nms_top_n=1000,
        iou_threshold=0.7,
        min_score=0,
        min_side=0,
    )
    fields |= _anchors(fields, weights.anchors_per_cell, levels)
    width, channels, *_ = weights.shape("proposals.hidden.0.weight", rank=4)
    own_width = {} if width == channels else {"width": width}
    return fields | own_width | {"convolutions": weights.count("proposals.hidden")}


def _retinanet(weights: Weights, settings: ImportSettings, levels: int) -> dict[str, Any]:
    proposals = settings.get_section(
        "proposals",
        anchor_sizes=octave_sizes(),
        anchor_ratios=_RATIOS,
        pre_nms_top_n=1000,
        min_side=0,
    )
    tower = f"{DENSE_HEAD}.class_tower"
    return {
        "family": "retinanet",
        "proposals": proposals | _anchors(proposals, weights.anchors_per_cell, levels),
        "head": {
            "widths": weights.widths(tower, rank=4),
            "norm_groups": infer_norm_groups(weights, settings, f"{tower}.0", "head.norm_groups"),
        },
    }


def _anchors(proposals: dict[str, Any], anchors: int, levels: int) -> dict[str, Any]:
    """Makes a list for each level of both, unless they have that form already.

    Plain sizes are shared out among the levels in order, or else every level has them all.
    """
    sizes, ratios = proposals["anchor_sizes"], proposals["anchor_ratios"]
    if not isinstance(ratios[0], Sequence):
        ratios = [ratios] * levels
    share = anchors // len(ratios[0])
    if not isinstance(sizes[0], Sequence):
        if len(sizes) == share * levels:
            sizes = [sizes[level * share : (level + 1) * share] for level in range(levels)]
        else:
            sizes = [sizes] * levels
    if len(sizes[0]) * len(ratios[0]) != anchors:
        raise RefusalError(
            f"it has {anchors} anchors a cell on each of {levels} levels, which {len(sizes[0])} "
            f"sizes and {len(ratios[0])} ratios do not make",
            "Pass its --anchor-sizes and --anchor-ratios.",
        )
    return {"anchor_sizes": sizes, "anchor_ratios": ratios}
