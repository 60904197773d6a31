"""Finds a checkpoint's trunk and neck in the table of backbones."""

import re
from typing import Any

from roiserve.convert.importers.rcnn.assembly.staged_trunks import STAGED_CONVERTERS
from roiserve.convert.importers.rcnn.description import (
    DENSE_HEAD,
    FIRST_LATERAL,
    NECK,
    TRUNK,
    Description,
    Weights,
)
from roiserve.convert.importers.rcnn.refusals import UnsupportedBackboneError
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import ModelError
from roiserve.models.backbones.registry import NECKS, TRUNKS
from roiserve.spec import BackboneSpec
from roiserve.spec.backbone import EXPORTED, NO_NECK

_USUAL_NORM_GROUPS = 32


def infer_backbone(description: Description) -> tuple[BackboneSpec, Weights]:
    """The backbone's settings, and the weights with the trunk's in the form of our layers."""
    origin, weights, settings, _ = description
    first_reader = f"{DENSE_HEAD}.class_tower.0" if weights.is_retinanet else "proposals.hidden.0"
    channels = weights.shape(f"{first_reader}.weight", rank=4)[1]
    if settings.exports_backbone:
        return _exported_backbone(channels, settings), weights

    fields: dict[str, Any] = {
        "channels": channels,
        "stride_in_1x1": settings.get_if_set("backbone.stride_in_1x1", False),
    }
    neck = _recognise_neck(weights)
    trunk, weights = _recognise_trunk(weights)
    if trunk in STAGED_CONVERTERS:
        fields[trunk], weights = STAGED_CONVERTERS[trunk](weights, settings, origin)
    stem = f"{TRUNK}.{TRUNKS[trunk].stem}"
    for field, layer in (("pyramid_norm_groups", FIRST_LATERAL), ("norm_groups", stem)):
        fields[field] = infer_norm_groups(weights, settings, layer, f"backbone.{field}")
    fields |= TRUNKS[trunk].infer_fields(weights.shapes_in(TRUNK))
    # Weights cannot show a ResNet's dilation, so it needs a source that has a usual one.
    if neck == NO_NECK and "stages" in fields and settings.peek("backbone.dilated") is None:
        raise UnsupportedBackboneError("its backbone has no feature pyramid")
    fields["dilated"] = fields.get("stages") == 4 and settings.get_if_set("backbone.dilated", False)
    trunk_maps = TRUNKS[trunk].maps(BackboneSpec(trunk=trunk, **fields))
    if neck == NO_NECK and trunk_maps[-1].channels != fields["channels"]:
        raise ModelError("its backbone has no feature pyramid, but its heads were made for one")
    if neck != NO_NECK:
        fields["first_map"] = max(0, len(trunk_maps) - weights.count(f"{NECK}.lateral"))
        fields["extra_levels"] = _extra_levels(weights, settings, fields["channels"])
    return BackboneSpec(trunk=trunk, neck=neck, **fields), weights


def _exported_backbone(channels: int, settings: ImportSettings) -> BackboneSpec:
    if set(widths := settings.peek("backbone.exported_channels")) != {channels}:
        raise ModelError(
            f"its backbone's maps have {widths} channels, but its heads take {channels}"
        )
    measured = ("exported_strides", "exported_activations_per_pixel")
    fields = {name: settings.peek(f"backbone.{name}") for name in measured}
    return BackboneSpec(trunk=EXPORTED, stride_in_1x1=False, channels=channels, **fields)


def _extra_levels(weights: Weights, settings: ImportSettings, channels: int) -> dict[str, Any]:
    section, first = "backbone.extra_levels", f"{NECK}.extra.0"
    if not (convolutions := weights.count(f"{NECK}.extra")):
        return {"count": settings.get_if_set(f"{section}.count", 1)}
    reads_trunk = weights.shape(f"{first}.weight", rank=4)[1] != channels
    return {
        "count": convolutions,
        "norm_groups": infer_norm_groups(weights, settings, first, "backbone.pyramid_norm_groups"),
        **settings.get_section(section, source="trunk" if reads_trunk else "output", relu=True),
    }


def infer_norm_groups(weights: Weights, settings: ImportSettings, layer: str, setting: str) -> int:
    """The groups of a layer's GroupNorm, or zero if it has none."""
    return int(settings.use(setting, _USUAL_NORM_GROUPS)) if weights.has_group_norm(layer) else 0


def stem_name(backbone: BackboneSpec) -> str | None:
    """Our name for the convolution that reads the pixels, unless the backbone is exported."""
    return None if backbone.trunk == EXPORTED else f"{TRUNK}.{TRUNKS[backbone.trunk].stem}"


def takes_grey(backbone: BackboneSpec, weights: Weights) -> bool:
    stem = stem_name(backbone)
    return stem is not None and weights.shape(f"{stem}.weight", rank=4)[1] == 1


def _recognise_neck(weights: Weights) -> str:
    for name, neck in NECKS.items():
        if neck.recognise(weights.shapes_in(NECK)):
            return name
    raise UnsupportedBackboneError("its neck is neither a feature pyramid nor a PAFPN")


def _recognise_trunk(weights: Weights) -> tuple[str, Weights]:
    for name, trunk in TRUNKS.items():
        if trunk.recognise(weights.shapes_in(TRUNK)):
            new_names = {key: key for key in weights.tensors}
            for key in weights.shapes_in(TRUNK):
                new_key = key
                for pattern, replacement in trunk.key_mapping.items():
                    new_key = re.sub(pattern, replacement, new_key)
                new_names[f"{TRUNK}.{key}"] = f"{TRUNK}.{new_key}"
            return name, weights.renamed(new_names)
    raise UnsupportedBackboneError(f"its backbone is none of {', '.join(TRUNKS)}, nor a ResNeXt")
