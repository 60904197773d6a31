"""The table of trunks and necks, under the names that `model.json` gives them."""

import math

from torch import nn

from roiserve.core.errors import ModelError
from roiserve.models.backbones.base import Backbone, NeckEntry, ShapeSpec, TrunkEntry
from roiserve.models.backbones.convnext import CONVNEXT
from roiserve.models.backbones.fpn import FPN, PAFPN
from roiserve.models.backbones.mobilenet import MOBILENET_V3_LARGE
from roiserve.models.backbones.no_neck import LAST_MAP
from roiserve.models.backbones.resnet import RESNETS
from roiserve.models.backbones.swin import SWIN
from roiserve.spec import BackboneSpec
from roiserve.spec.backbone import EXPORTED, NO_NECK

TRUNKS: dict[str, TrunkEntry] = {
    **RESNETS,
    "mobilenet_v3_large": MOBILENET_V3_LARGE,
    "swin": SWIN,
    "convnext": CONVNEXT,
}
NECKS: dict[str, NeckEntry] = {
    "fpn": FPN,
    "pafpn": PAFPN,
    NO_NECK: LAST_MAP,
}
_SEVERAL_CANVASES = 2  # the margin over one run that the trunks' own figures have


def output_maps(spec: BackboneSpec) -> tuple[ShapeSpec, ...]:
    """The maps that a backbone returns, from which every later part sizes itself."""
    if spec.trunk == EXPORTED:
        return tuple(ShapeSpec(stride, spec.channels) for stride in spec.exported_strides)
    if spec.trunk not in TRUNKS:
        raise ModelError(f"backbone.trunk: {spec.trunk!a:.100} is none of {', '.join(TRUNKS)}")
    if spec.neck not in NECKS:
        raise ModelError(f"backbone.neck: {spec.neck!a:.100} is none of {', '.join(NECKS)}")
    trunk_maps = TRUNKS[spec.trunk].maps(spec)
    if spec.first_map >= len(trunk_maps):
        raise ModelError(f"backbone.first_map: its trunk has only {len(trunk_maps)} maps")
    return NECKS[spec.neck].maps(trunk_maps, spec)


def build_backbone(spec: BackboneSpec, heads_only: bool = False) -> Backbone:
    """With `heads_only` it has no layers, since an exported graph is to take its place."""
    if heads_only:
        return Backbone(nn.Identity(), nn.Identity())
    if spec.trunk == EXPORTED:
        raise ModelError(
            "this model's backbone exists only in its ONNX graph, so only --engine onnxruntime can "
            "run it. To change it, import it again."
        )
    trunk = TRUNKS[spec.trunk]
    return Backbone(trunk.build(spec), NECKS[spec.neck].build(trunk.maps(spec), spec))


def activations_per_pixel(spec: BackboneSpec) -> int:
    """The memory that a whole detector on it takes, in values for each pixel of the canvas."""
    if spec.trunk != EXPORTED:
        return TRUNKS[spec.trunk].activations_per_pixel
    if spec.exported_activations_per_pixel is None:  # an older folder, so assume the worst
        return _SEVERAL_CANVASES * max(trunk.activations_per_pixel for trunk in TRUNKS.values())
    # The proposal network's hidden layer makes a second copy of each map.
    heads = sum(level.channels / level.stride**2 for level in output_maps(spec))
    return _SEVERAL_CANVASES * (spec.exported_activations_per_pixel + math.ceil(heads))


def prefers_winograd(spec: BackboneSpec) -> bool:
    return spec.trunk != EXPORTED and TRUNKS[spec.trunk].prefers_winograd
