"""Works out a `model.json` from the weights' shapes and the settings, and guesses the rest."""

import math
from collections.abc import Sequence
from typing import Any

from roiserve.convert.importers.rcnn.layouts import Layout
from roiserve.convert.importers.rcnn.settings import DELTA_WEIGHTS, Settings
from roiserve.core.errors import ModelError
from roiserve.models.backbones.resnet import BLOCKS, WITH_BASIC_BLOCKS
from roiserve.spec import NEWEST_FORMAT_VERSION

STEM, FIRST_STAGE = "backbone.trunk.conv1", "roi_head.stages.0"
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_SIZES, _RATIOS = (32, 64, 128, 256, 512), (0.5, 1, 2)
_NORM_GROUPS = 32
_MMDETECTION_THIRD_STAGE = (1 / 0.033, 1 / 0.033, 1 / 0.067, 1 / 0.067)
_LOWEST_SCORE = 1e-6  # a score of zero marks padding


def class_count(layout: Layout) -> int:
    """The classes without the background."""
    return layout.shape(f"{FIRST_STAGE}.logits.weight", rank=2)[0] - 1


def stem_weight(layout: Layout) -> str | None:
    """Our name for the first convolution's weight, unless the backbone is to be exported."""
    names = (f"{STEM}.weight", "backbone.trunk.0.0.weight")
    return next((name for name in names if name in layout.weights), None)


def is_grey(layout: Layout) -> bool:
    return bool((stem := stem_weight(layout)) and layout.shape(stem, rank=4)[1] == 1)


def describe(layout: Layout, settings: Settings) -> dict[str, Any]:
    """The fields of an `ImportedSpec`, but for its labels. A missing weight raises `KeyError`."""
    backbone = _backbone(layout, settings)
    is_mobile = backbone["trunk"] == "mobilenet_v3_large"
    levels = len(backbone.get("exported_strides", ())) or (3 if is_mobile else 5)
    pooled_levels = 1 if is_mobile else 4  # MobileNet's two maps have one stride
    thresholds = settings.section("thresholds", min_score=0.05, iou_threshold=0.5, max_boxes=100)
    fields = {
        "format_version": NEWEST_FORMAT_VERSION,
        "family": "faster-rcnn-fpn",
        "origin": layout.origin,
        "preprocessing": _preprocessing(layout, settings, backbone),
        "backbone": backbone,
        "proposals": _proposals(layout, settings, levels, is_mobile),
        "roi_head": _box_head(layout, settings, pooled_levels, backbone["channels"]),
        "thresholds": thresholds | {"min_score": thresholds["min_score"] or _LOWEST_SCORE},
    }
    if layout.count("masks.predictors"):
        fields["mask_head"] = _mask_head(layout, settings, pooled_levels)
    if any(name.startswith("keypoints.") for name in layout.weights):
        fields["keypoint_head"] = _keypoint_head(layout, settings, pooled_levels)
    return fields


def _backbone(layout: Layout, settings: Settings) -> dict[str, Any]:
    fields: dict[str, Any] = {"stride_in_1x1": False}
    fields["channels"] = layout.shape("proposals.objectness.weight", rank=4)[1]
    if strides := settings.peek("backbone.exported_strides"):
        return fields | {"trunk": "exported", "exported_strides": strides}

    fields["trunk"] = _trunk(layout)
    lateral = "backbone.neck.lateral.0"
    fields["pyramid_norm_groups"] = _norm_groups(layout, settings, lateral, "backbone.pyramid_")
    if fields["trunk"] not in BLOCKS:
        return fields
    fields["norm_groups"] = _norm_groups(layout, settings, STEM, "backbone.")
    if fields["trunk"] not in WITH_BASIC_BLOCKS:
        width, group_width, *_ = layout.shape("backbone.trunk.layer1.0.conv2.weight", rank=4)
        fields |= {"groups": max(1, width // group_width), "width_per_group": group_width}
    if layout.origin != "torchvision":
        # Detectron2's ResNeXt and GroupNorm models stride as PyTorch's do.
        is_usual = fields.get("groups", 1) == 1 and not fields["norm_groups"]
        guess = layout.origin == "detectron2" and is_usual
        fields |= settings.section("backbone", stride_in_1x1=guess)
    return fields


def _trunk(layout: Layout) -> str:
    advice = ""
    if layout.origin == "torchvision":
        advice = ". roiserve.import_torchvision takes a live model with any backbone"
    if not layout.count("backbone.neck.lateral"):
        raise ModelError(f"its backbone has no feature pyramid{advice}")
    if "backbone.trunk.16.0.weight" in layout.weights and layout.count("backbone.trunk") == 17:
        return "mobilenet_v3_large"
    blocks = tuple(layout.count(f"backbone.trunk.layer{stage}") for stage in range(1, 5))
    is_basic = "backbone.trunk.layer1.0.conv3.weight" not in layout.weights
    for name in BLOCKS:
        if BLOCKS[name] == blocks and is_basic == (name in WITH_BASIC_BLOCKS):
            return name
    raise ModelError(f"its backbone is not a ResNet, a ResNeXt or MobileNetV3-Large{advice}")


def _norm_groups(layout: Layout, settings: Settings, layer: str, prefix: str) -> int:
    has_groups = layout.has_group_norm(layer)
    return int(settings.get(f"{prefix}norm_groups", _NORM_GROUPS)) if has_groups else 0


def _preprocessing(layout: Layout, settings: Settings, backbone: dict[str, Any]) -> dict[str, Any]:
    stride_in_1x1 = backbone["stride_in_1x1"]
    if layout.origin == "detectron2" and (backbone["norm_groups"] or backbone.get("groups", 1) > 1):
        is_bgr, is_unscaled = True, bool(backbone["norm_groups"])
    else:
        is_bgr = is_unscaled = stride_in_1x1
    channels = 1 if is_grey(layout) else 3
    if layout.origin != "torchvision" and channels == 3:
        settings.get("bgr", is_bgr)
    fields = settings.section(
        "preprocessing",
        short_side=800,
        long_side=1333,
        canvas_step=32,
        mean=_MEAN[:channels],
        std=((1, 1, 1) if is_unscaled else _STD)[:channels],
    )
    for name in ("mean", "std"):
        if channels == 1 and len(set(fields[name])) > 1:
            raise ModelError(f"it takes grey images, so its {name} must be one number")
        if len(set(fields[name])) == 1:
            fields[name] = [fields[name][0]] * 3
    return fields | {"reduced_decoding": False, "resizing": layout.origin}


def _proposals(layout: Layout, settings: Settings, levels: int, is_mobile: bool) -> dict[str, Any]:
    fields = settings.section(
        "proposals",
        anchor_sizes=_SIZES,
        anchor_ratios=_RATIOS,
        pre_nms_top_n=1000,
        post_nms_top_n=1000,
        iou_threshold=0.7,
        min_score=0.05 if is_mobile else 0,
        min_side=0,
    )
    anchors = layout.shape("proposals.objectness.weight", rank=4)[0]
    fields |= _anchors(fields["anchor_sizes"], fields["anchor_ratios"], anchors, levels)
    return fields | {"convolutions": layout.count("proposals.hidden")}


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


def _pooling(layout: Layout, settings: Settings, head: str, levels: int) -> dict[str, Any]:
    is_torchvision = layout.origin == "torchvision"
    fields = settings.section(
        head,
        levels=levels,
        canonical_scale=224,
        sampling_ratio=2 if is_torchvision else 0,
        aligned=not is_torchvision,
    )
    level = settings.peek(f"{head}.canonical_level")  # only a live model can change these two
    fields["canonical_level"] = 4 if level is None else level
    fields["first_level"] = settings.peek(f"{head}.first_level") or 0
    return fields


def _widths(layout: Layout, prefix: str, rank: int) -> list[int]:
    """The output channels of a numbered list of layers."""
    return [layout.shape(f"{prefix}.{i}.weight", rank)[0] for i in range(layout.count(prefix))]


def _box_head(layout: Layout, settings: Settings, levels: int, channels: int) -> dict[str, Any]:
    convolutions = _widths(layout, f"{FIRST_STAGE}.convolutions", rank=4)
    hidden = _widths(layout, f"{FIRST_STAGE}.hidden", rank=2)
    if not hidden:
        raise ModelError("its box head has no fully connected layer")
    inputs = layout.shape(f"{FIRST_STAGE}.hidden.0.weight", rank=2)[1]
    fields: dict[str, Any] = _pooling(layout, settings, "roi_head", levels) | {
        "bins": math.isqrt(inputs // (convolutions[-1] if convolutions else channels)),
        "convolutions": len(convolutions),
        "convolution_width": convolutions[0] if convolutions else channels,
        "norm_groups": _norm_groups(layout, settings, f"{FIRST_STAGE}.convolutions.0", "roi_head."),
        "hidden_widths": hidden,
        **settings.section("roi_head", delta_weights=DELTA_WEIGHTS[0]),
    }
    if (stages := layout.count("roi_head.stages")) > 1:
        third = _MMDETECTION_THIRD_STAGE if layout.origin == "mmdetection" else DELTA_WEIGHTS[2]
        later = [DELTA_WEIGHTS[1], third][: stages - 1]
        fields |= settings.section("roi_head", later_delta_weights=later)
        if len(fields["later_delta_weights"]) != stages - 1:
            raise ModelError(f"it is a cascade of {stages} stages, so it needs its configuration")
    return fields


def _instance_layers(
    layout: Layout, settings: Settings, head: str, predictor: str, levels: int
) -> dict[str, Any]:
    return _pooling(layout, settings, head, levels) | {
        **settings.section(head, bins=14),
        "widths": _widths(layout, f"{predictor}.convolutions", rank=4),
        "norm_groups": _norm_groups(layout, settings, f"{predictor}.convolutions.0", f"{head}."),
    }


def _mask_head(layout: Layout, settings: Settings, levels: int) -> dict[str, Any]:
    return _instance_layers(layout, settings, "mask_head", "masks.predictors.0", levels) | {
        "upsampled_width": layout.shape("masks.predictors.0.upsample.weight", rank=4)[1],
        "predictors": layout.count("masks.predictors"),
        **settings.section("mask_head", threshold=0.5),
    }


def _keypoint_head(layout: Layout, settings: Settings, levels: int) -> dict[str, Any]:
    keypoints = layout.shape("keypoints.predictor.upsample.weight", rank=4)[1]
    layers = _instance_layers(layout, settings, "keypoint_head", "keypoints.predictor", levels)
    return layers | {"keypoints": keypoints}
