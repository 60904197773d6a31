"""Builds our network for another framework's weights, and checks that the two belong together."""

import copy
import re
from typing import Any, NamedTuple

from pydantic import ValidationError

from roiserve.convert.importers.rcnn.assembly.backbone import infer_backbone, stem_name
from roiserve.convert.importers.rcnn.assembly.infer_spec import infer_spec
from roiserve.convert.importers.rcnn.assembly.load_weights import load_weights
from roiserve.convert.importers.rcnn.description import FIRST_LATERAL, Description, Weights
from roiserve.convert.importers.rcnn.refusals import UnsupportedHeadError, as_refusal
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import ModelError
from roiserve.models.backbones.registry import output_maps
from roiserve.models.detector import Detector
from roiserve.models.families import build_rcnn, build_retinanet, validate_imported
from roiserve.spec import RcnnSpec, RetinaNetSpec, describe_validation_error

_USUAL_LAYERS = r"\.(convolutions\.\d+(\.norm)?|hidden\.\d+|upsample|logits|ious)\.\w+"
# For each instance head: the start of all its keys, and of those that we understand.
_INSTANCE_HEADS = {
    "masks": (
        r"masks\.|mask_scoring\.|roi_heads?\.mask_",
        r"(masks\.predictors\.\d|mask_scoring\.predictor)",
    ),
    "keypoints": (r"keypoints\.|roi_heads?\.keypoint_", r"keypoints\.predictor"),
}


class ImportedModel(NamedTuple):
    spec: RcnnSpec | RetinaNetSpec
    detector: Detector


def assemble(description: Description) -> ImportedModel:
    """Raises `ModelError` if a weight is missing or left over.

    The error is an `UnsupportedHeadError` if the boxes alone could be imported.
    """
    settings = description.settings
    try:
        return _assemble(description)
    except ModelError as error:
        starts = "|".join(start for start, _ in _INSTANCE_HEADS.values())
        has_heads = any(re.match(starts, name) for name in description.weights.tensors)
        if settings.boxes_only or not (has_heads or settings.unsupported):
            raise
        without_heads = copy.deepcopy(settings)
        without_heads.boxes_only = True
        _assemble(description._replace(settings=without_heads))  # its error matters more
        raise UnsupportedHeadError(as_refusal(error).reason) from None


def _assemble(description: Description) -> ImportedModel:
    weights = _drop_unused_heads(description.weights, description.settings)
    try:
        backbone, weights = infer_backbone(description._replace(weights=weights))
        description = description._replace(weights=weights)
        spec = infer_spec(description, backbone)
    except ValidationError as error:
        cause = describe_validation_error(error)
        raise ModelError(f"its settings are not valid. {cause}") from None
    validate_imported(spec)
    _require_config_fits_weights(description, spec)
    heads_only = description.settings.exports_backbone
    detector: Detector
    if isinstance(spec, RetinaNetSpec):
        detector = build_retinanet(spec, heads_only)
    else:
        detector = build_rcnn(spec, heads_only)
    load_weights(detector, spec, description)
    return ImportedModel(spec, detector.eval())


def _drop_unused_heads(weights: Weights, settings: ImportSettings) -> Weights:
    """Leaves out the instance heads that the user or the source has switched off.

    Raises `ModelError` if we cannot run one of the others.
    """
    if settings.boxes_only and weights.shapes_in("mask_scoring"):
        settings.warnings.append(
            "--boxes-only also leaves out its mask scoring, so its scores are its boxes' own, and "
            "differ from those that MMDetection 3 gives"
        )
    for head, (start, usual_start) in _INSTANCE_HEADS.items():
        names = [name for name in weights.tensors if re.match(start, name)]
        if settings.boxes_only or head in settings.disabled_heads:
            settings.expected.pop(head, None)
            if names and not settings.boxes_only:
                settings.warnings.append(
                    f"its {head} are left out: {settings.disabled_heads[head]}"
                )
            weights = weights.without(re.compile(start).match)
            continue
        cause = settings.unsupported.get(head)
        unusual = [name for name in names if not re.fullmatch(usual_start + _USUAL_LAYERS, name)]
        if unusual and not cause:
            cause = f"their head has layers that we lack, such as {weights.quoted_key(unusual[0])}"
        if cause:
            raise ModelError(f"its {head} cannot be imported, since {cause}")
    return weights


def _require_config_fits_weights(description: Description, spec: RcnnSpec | RetinaNetSpec) -> None:
    weights, deformable = description.weights, spec.backbone.deformable

    def kind_of_norm(layer: str) -> str:
        if weights.has_group_norm(layer):
            return "GroupNorm"
        return "BatchNorm" if weights.has_norm(layer) else "no norm"

    found: dict[str, Any] = {
        "trunk": spec.backbone.trunk,
        "groups": spec.backbone.groups,
        "neck": spec.backbone.neck,
        "strides": [level.stride for level in output_maps(spec.backbone)],
        "deformable stages": list(deformable.stages) if deformable else [],
        "classes": weights.class_count,
        "trunk norm": kind_of_norm(stem_name(spec.backbone) or ""),
        "pyramid norm": kind_of_norm(FIRST_LATERAL),
        "detector": "RetinaNet" if weights.is_retinanet else "R-CNN",
    }
    if stages := spec.backbone.swin or spec.backbone.convnext:
        found["depths"] = list(stages.depths)
    if spec.backbone.swin:
        found["window"] = spec.backbone.swin.window
    if isinstance(spec, RcnnSpec):
        found |= {
            "stages": 1 + len(spec.roi_head.later_delta_weights),
            "bins": spec.roi_head.bins,
            "res5 head": spec.roi_head.res5,
            "deformable pooling": spec.roi_head.deformable_pooling is not None,
            "masks": spec.mask_head is not None,
            "keypoints": spec.keypoint_head is not None,
        }
    for name, (expected, config_key) in description.settings.expected.items():
        if expected != found.get(name):
            raise ModelError(
                f"its configuration is for other weights. By {config_key} it has {name}: "
                f"{expected}, but by its weights {found.get(name)}."
            )
