"""Builds our network for another framework's weights, and checks that the two belong together."""

import copy
import re
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError
from torch import nn

from roiserve.convert.importers.labels import Labels
from roiserve.convert.importers.rcnn.infer_spec import STEM, class_count, describe
from roiserve.convert.importers.rcnn.layouts import Layout
from roiserve.convert.importers.rcnn.load_weights import fill
from roiserve.convert.importers.rcnn.settings import Settings
from roiserve.convert.importers.rcnn.unsupported import other_layers
from roiserve.core.errors import ModelError
from roiserve.models.families import build_imported
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.spec import ImportedSpec, describe_validation_error

# For each instance head: the start of all its keys, and the form of those that we understand.
_INSTANCE_HEADS = {
    "masks": (r"masks\.|roi_heads?\.mask_", r"masks\.predictors\.\d\."),
    "keypoints": (r"keypoints\.|roi_heads?\.keypoint_", r"keypoints\.predictor\."),
}
_USUAL_LAYERS = r"(convolutions\.\d+(\.norm)?|upsample|logits)\.\w+"
_PARTS = {
    "backbone.neck": "feature pyramid",
    "backbone": "backbone",
    "proposals": "region proposal network",
    "roi_head": "box head",
    "masks": "mask head",
    "keypoints": "keypoint head",
}


class UnsupportedHeadError(ModelError):
    """A mask head or a keypoint head cannot be imported, though the boxes can."""


class Imported(NamedTuple):
    spec: ImportedSpec
    detector: TwoStageDetector


def assemble(
    layout: Layout, settings: Settings, labels: Labels, backbone: nn.Module | None = None
) -> Imported:
    """Raises `ModelError` if a weight is missing or left over. `backbone` is one to export.

    That is an `UnsupportedHeadError` if the boxes alone could be imported.
    """
    try:
        return _assemble(layout, settings, labels, backbone)
    except ModelError as error:
        starts = "|".join(start for start, _ in _INSTANCE_HEADS.values())
        has_heads = any(re.match(starts, name) for name in layout.weights)
        if settings.boxes_only or not (has_heads or settings.unsupported):
            raise
        without_heads = copy.deepcopy(settings)
        without_heads.boxes_only = True
        _assemble(layout, without_heads, labels, backbone)  # a fault here matters more
        raise UnsupportedHeadError(str(error).rstrip(".")) from None


def _assemble(
    layout: Layout, settings: Settings, labels: Labels, backbone: nn.Module | None
) -> Imported:
    layout = _with_wanted_heads(layout, settings)
    try:
        fields = describe(layout, settings)
        fields["roi_head"]["unused_classes"] = class_count(layout) - len(labels.names)
        fields |= {"labels": labels.names, "category_ids": labels.category_ids}
        spec = ImportedSpec.model_validate(fields)
        _require_claims_hold(settings, layout, spec)
        detector = build_imported(spec, backbone)
        fill(detector, layout, settings, labels.rows)
    except KeyError as missing:
        raise _incomplete(missing) from None
    except ValidationError as error:
        raise ModelError(
            f"its settings are not valid. {describe_validation_error(error)}"
        ) from None
    return Imported(spec, detector.eval())


def checked_class_count(layout: Layout) -> int:
    """The classes without the background. Raises `ModelError` for a kind of model that we lack."""
    if cause := other_layers(layout.keys.values()):
        raise ModelError(f"it has {cause}")
    try:
        return class_count(layout)
    except KeyError as missing:
        raise _incomplete(missing) from None


def _incomplete(missing: KeyError) -> ModelError:
    """The key is ours, and would mean nothing to the user."""
    name = missing.args[0]
    part = next(part for prefix, part in _PARTS.items() if name.startswith(prefix))
    tensor = name.rpartition(".")[2]
    return ModelError(f"it is incomplete, or its {part} is unusual: a layer there has no {tensor}")


def _with_wanted_heads(layout: Layout, settings: Settings) -> Layout:
    """Leaves out the instance heads that the user or the source has switched off.

    Raises `ModelError` if we cannot run one of the others.
    """
    weights = layout.weights
    for head, (start, usual_start) in _INSTANCE_HEADS.items():
        names = [name for name in weights if re.match(start, name)]
        if settings.boxes_only or head in settings.switched_off:
            settings.claims.pop(head, None)
            if names and not settings.boxes_only:
                settings.warnings.append(f"its {head} are left out: {settings.switched_off[head]}")
            weights = {name: value for name, value in weights.items() if name not in names}
            continue
        cause = settings.unsupported.get(head)
        unusual = [name for name in names if not re.fullmatch(usual_start + _USUAL_LAYERS, name)]
        if unusual and not cause:
            cause = f"their head has layers that we lack, such as {layout.key(unusual[0])}"
        if cause:
            raise ModelError(f"its {head} cannot be imported, since {cause}")
    return replace(layout, weights=weights)


def _require_claims_hold(settings: Settings, layout: Layout, spec: ImportedSpec) -> None:
    """Refuses a configuration that was written for other weights."""

    def norm_of(layer: str) -> str:
        if layout.has_group_norm(layer):
            return "GroupNorm"
        return "BatchNorm" if f"{layer}.norm.weight" in layout.weights else "no norm"

    facts: dict[str, Any] = {
        "trunk": spec.backbone.trunk,
        "groups": spec.backbone.groups,
        "classes": class_count(layout),
        "stages": 1 + len(spec.roi_head.later_delta_weights),
        "bins": spec.roi_head.bins,
        "masks": spec.mask_head is not None,
        "keypoints": spec.keypoint_head is not None,
        "trunk norm": norm_of(STEM),
        "pyramid norm": norm_of("backbone.neck.lateral.0"),
    }
    for name, (claim, key) in settings.claims.items():
        if claim != facts[name]:
            raise ModelError(
                f"its configuration is for other weights. By {key} it has {name}: {claim}, but by "
                f"its weights {facts[name]}."
            )
