"""Imports a live torchvision model, which knows settings that no file records."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

from roiserve.convert.importers.rcnn.assembly.assemble import (
    ImportedModel,
    assemble,
)
from roiserve.convert.importers.rcnn.description import Description, Weights, is_of_backbone
from roiserve.convert.importers.rcnn.exported_backbone import LiveBackbone, save_imported
from roiserve.convert.importers.rcnn.module_parity import has_same_pyramid, require_same_heads
from roiserve.convert.importers.rcnn.refusals import (
    UnsupportedHeadError,
    as_refusal,
    default_next_step,
)
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.convert.importers.rcnn.sources.state_dict import find_state_dict, without_wrappers
from roiserve.convert.importers.rcnn.sources.torchvision import Torchvision
from roiserve.convert.importers.rcnn.sources.unsupported import reject_unsupported_layers
from roiserve.core.errors import ModelError, quoted

LiveModel: TypeAlias = detection.FasterRCNN | detection.RetinaNet
_PARTS = ("backbone.", "rpn.", "roi_heads.", "head.classification_head.", "head.regression_head.")
_NORM_GROUPS = {
    "backbone.body": "backbone.norm_groups",
    "backbone.fpn": "backbone.pyramid_norm_groups",
    "head.": "head.norm_groups",
    "roi_heads.box_head": "roi_head.norm_groups",
    "roi_heads.mask_head": "mask_head.norm_groups",
}
# Each part whose code we do not read, with its class and the methods that decide its answers.
_TRANSFORM = (
    detection.transform.GeneralizedRCNNTransform,
    ["forward", "normalize", "resize", "postprocess"],
)
_ANCHORS = (detection.rpn.AnchorGenerator, ["forward", "generate_anchors"])
_RETINANET_MODULES = {
    "": (detection.RetinaNet, ["forward", "postprocess_detections"]),
    "transform": _TRANSFORM,
    "anchor_generator": _ANCHORS,
}
_RCNN_MODULES = {
    "": (detection.FasterRCNN, ["forward"]),
    "transform": _TRANSFORM,
    "rpn": (detection.rpn.RegionProposalNetwork, ["forward", "filter_proposals"]),
    "rpn.anchor_generator": _ANCHORS,
    "roi_heads": (detection.roi_heads.RoIHeads, ["forward", "postprocess_detections"]),
}


def import_live_model(model: LiveModel, labels: Sequence[str] | None, out: Path) -> list[str]:
    """Writes a model folder, and returns a warning for each thing that it leaves out."""
    if not isinstance(model, LiveModel):
        raise ModelError(
            f"the model must be torchvision's FasterRCNN or RetinaNet, not {type(model).__name__}"
        )
    model = copy.deepcopy(model).cpu().float().eval()
    try:
        weights, warnings = _drop_added_parts(find_state_dict(model.state_dict()).weights)
        warnings += _find_custom_code(model)
        heads = weights.without(is_of_backbone)
        reject_unsupported_layers(heads)
        with default_next_step("Give a label for each of its classes, or none."):
            names = Torchvision().choose_labels(heads, labels, {})
        backbone = LiveBackbone(model)
        settings = _read_settings(model, backbone)
        graph = None
        imported = _try_our_backbone(model, Description("torchvision", weights, settings, names))
        if not imported:
            settings = _read_settings(model, backbone)
            settings.exports_backbone = True
            graph = backbone.export(settings)
            imported = assemble(Description("torchvision", heads, settings, names))
        require_same_heads(model, imported, names.rows)
        save_imported(out, imported, graph)
    except UnsupportedHeadError as error:
        raise ModelError(
            f"cannot import this model: {error.reason}. To import the rest, set that head to None."
        ) from None
    except ModelError as error:
        raise ModelError(f"cannot import this model: {as_refusal(error)}") from None
    return warnings + settings.warnings


def _try_our_backbone(model: LiveModel, description: Description) -> ImportedModel | None:
    """The model on our own layers, which every engine and precision can run, if they fit it."""
    try:
        imported = assemble(description)
    except ModelError:
        return None
    return imported if has_same_pyramid(model, imported) else None


def _drop_added_parts(weights: Weights) -> tuple[Weights, list[str]]:
    """Drops the weights that a subclass has added beside torchvision's parts, with warnings."""
    added = {
        name: key.partition(".")[0]
        for name, key in weights.file_keys.items()
        if not without_wrappers(key).startswith(_PARTS)
    }
    warnings = [
        f"its {quoted(module)} is left out, since it is no part of the detector"
        for module in sorted(set(added.values()))
    ]
    return weights.without(lambda name: name in added), warnings


def _find_custom_code(model: LiveModel) -> Iterator[str]:
    modules = _RETINANET_MODULES if isinstance(model, detection.RetinaNet) else _RCNN_MODULES
    for name, (stock, methods) in modules.items():
        part = model.get_submodule(name)
        for method in methods:
            if getattr(getattr(part, method, None), "__func__", None) is not getattr(stock, method):
                yield f"its own {type(part).__name__}.{method} is left out, for torchvision's"
        if part._forward_hooks or part._forward_pre_hooks:
            yield f"the hooks on its {type(part).__name__} are left out"


def _read_settings(model: LiveModel, backbone: LiveBackbone) -> ImportSettings:
    transform = model.transform
    if transform.fixed_size is not None:
        raise ModelError("it stretches images to a fixed size")
    settings = ImportSettings(ImportOptions())
    preprocessing = {
        "short_side": transform.min_size[-1],
        "long_side": transform.max_size,
        "canvas_step": transform.size_divisible,
        "mean": [255 * float(value) for value in transform.image_mean],
        "std": [255 * float(value) for value in transform.image_std],
    }
    settings.read(preprocessing, "preprocessing")
    if isinstance(model, detection.RetinaNet):
        _read_retinanet(model, settings)
    else:
        _read_rcnn(model, backbone, settings)
    _read_norms(model, settings)
    return settings


def _read_retinanet(model: detection.RetinaNet, settings: ImportSettings) -> None:
    proposals = {
        "anchor_sizes": model.anchor_generator.sizes,
        "anchor_ratios": model.anchor_generator.aspect_ratios,
        "pre_nms_top_n": model.topk_candidates,
    }
    settings.read(proposals, "proposals")
    settings.read(_thresholds(model), "thresholds")
    settings.read({"proposal_delta_weights": model.box_coder.weights})


def _thresholds(part: Any) -> dict[str, Any]:
    return {
        "min_score": max(part.score_thresh, 0),
        "iou_threshold": part.nms_thresh,
        "max_boxes": part.detections_per_img,
    }


def _read_rcnn(
    model: detection.FasterRCNN, backbone: LiveBackbone, settings: ImportSettings
) -> None:
    rpn, heads = model.rpn, model.roi_heads
    proposals = {
        "anchor_sizes": rpn.anchor_generator.sizes,
        "anchor_ratios": rpn.anchor_generator.aspect_ratios,
        "pre_nms_top_n": rpn._pre_nms_top_n["testing"],
        "post_nms_top_n": rpn._post_nms_top_n["testing"],
        "iou_threshold": rpn.nms_thresh,
        "min_score": rpn.score_thresh,
        "min_side": rpn.min_size,
    }
    settings.read(proposals, "proposals")
    settings.read(_thresholds(heads), "thresholds")
    settings.read({"proposal_delta_weights": rpn.box_coder.weights})
    settings.read({"delta_weights": heads.box_coder.weights}, "roi_head")
    settings.read(_pooling(heads.box_roi_pool, backbone.strides), "roi_head")
    if heads.has_mask():
        settings.read(_pooling(heads.mask_roi_pool, backbone.strides), "mask_head")
    else:
        settings.disabled_heads["masks"] = "it lacks one of the three parts of a mask head"
    if heads.has_keypoint():
        settings.read(_pooling(heads.keypoint_roi_pool, backbone.strides), "keypoint_head")
    else:
        settings.disabled_heads["keypoints"] = "it lacks one of the three parts of a keypoint head"


def _pooling(pool: MultiScaleRoIAlign, strides: Mapping[str, int]) -> dict[str, Any]:
    if type(pool) is not MultiScaleRoIAlign or len(set(pool.output_size)) > 1:
        raise ModelError("it does not pool square features with torchvision's MultiScaleRoIAlign")
    pooled = {
        index: stride
        for index, (name, stride) in enumerate(strides.items())
        if name in pool.featmap_names
    }
    if not pooled:
        raise ModelError(f"it pools from {pool.featmap_names}, but its maps are {list(strides)}")
    # torchvision picks among the first few by their strides' range, as if each were twice the last.
    first, last = min(pooled), max(pooled)
    levels = 1 + round(math.log2(pooled[last] / pooled[first]))
    if any(pooled.get(first + step) != pooled[first] << step for step in range(levels)):
        raise ModelError(f"it pools from {pool.featmap_names}, whose strides do not double in turn")
    return {
        "first_level": first,
        "levels": levels,
        "bins": pool.output_size[0],
        "canonical_scale": pool.canonical_scale,
        "canonical_level": pool.canonical_level,
        "sampling_ratio": pool.sampling_ratio,
    }


def _read_norms(model: LiveModel, settings: ImportSettings) -> None:
    """Reads each normalisation's epsilon, and each part's groups."""
    weight_keys = {without_wrappers(key): key for key in model.state_dict()}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.GroupNorm):
            for part, setting in _NORM_GROUPS.items():
                if without_wrappers(name).startswith(part):
                    settings.read({setting: layer.num_groups})
        elif hasattr(layer, "eps") and (key := weight_keys.get(without_wrappers(f"{name}.weight"))):
            settings.layer_epsilons[key] = layer.eps
