"""The `model.json` of an R-CNN from torchvision, Detectron2 or MMDetection.

A field with a default came with format version 2.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from roiserve.core.masks import MaskRule
from roiserve.spec.common import Count, Fraction, Section, Side, Spec
from roiserve.spec.two_stage import Numbers, Preprocessing

Origin = Literal["torchvision", "detectron2", "mmdetection"]
TrunkName = Literal[
    "resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "mobilenet_v3_large", "exported"
]
DeltaWeights = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
_MAX_LEVELS = 16
_NormGroups = Annotated[int, Field(ge=0, le=8192)]
"""The groups of a part's GroupNorm layers. Zero means that it has none."""


class PyramidBackbone(Section):
    trunk: TrunkName
    """An "exported" backbone, its pyramid included, exists only in the folder's ONNX graph."""
    stride_in_1x1: bool
    groups: Side = 1
    width_per_group: Side = 64
    norm_groups: _NormGroups = 0
    pyramid_norm_groups: _NormGroups = 0
    channels: Side = 256
    exported_strides: tuple[Side, ...] = ()

    @property
    def is_resnet(self) -> bool:
        return self.trunk.startswith("resnet")

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each of the pyramid's levels."""
        if self.trunk == "exported":
            return self.exported_strides
        return (4, 8, 16, 32, 64) if self.is_resnet else (32, 32, 64)

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        _require_whole_groups(self.norm_groups, 64, self.groups * self.width_per_group)
        _require_whole_groups(self.pyramid_norm_groups, self.channels)
        return self


class PyramidProposals(Section):
    convolutions: Annotated[int, Field(ge=1, le=8)]
    anchor_sizes: Annotated[tuple[Numbers, ...], Field(max_length=_MAX_LEVELS)]
    anchor_ratios: Annotated[tuple[Numbers, ...], Field(max_length=_MAX_LEVELS)]
    pre_nms_top_n: Count
    post_nms_top_n: Count
    iou_threshold: Fraction
    min_score: Fraction
    min_side: NonNegativeFloat = 0


class Pooling(Section):
    """How a head takes its regions' features from the pyramid."""

    levels: Annotated[int, Field(ge=1, le=8)]
    canonical_scale: PositiveFloat
    canonical_level: Annotated[int, Field(ge=0, le=30)]
    bins: Annotated[int, Field(gt=0, le=64)]
    sampling_ratio: Annotated[int, Field(le=64)]
    aligned: bool | None = None
    """None means the origin's habit."""
    first_level: NonNegativeInt = 0

    @property
    def span(self) -> slice:
        """The pooled levels, as a slice of the pyramid."""
        return slice(self.first_level, self.first_level + self.levels)


class PyramidHead(Pooling):
    convolutions: Annotated[int, Field(ge=0, le=8)]
    hidden_widths: Annotated[tuple[Side, ...], Field(max_length=16)]
    delta_weights: DeltaWeights
    later_delta_weights: Annotated[tuple[DeltaWeights, ...], Field(max_length=7)] = ()
    """One entry for each stage of a cascade after the first."""
    convolution_width: Side = 256
    norm_groups: _NormGroups = 0
    unused_classes: Annotated[int, Field(ge=0, le=20_000)] = 0
    """Classes that take part in the softmax, after the labelled ones, and are never reported."""

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        _require_whole_groups(self.norm_groups, self.convolution_width)
        return self


class InstanceLayers(Pooling):
    """What a mask head and a keypoint head have in common."""

    widths: Annotated[tuple[Side, ...], Field(max_length=16)]
    """The output channels of each 3x3 convolution."""
    norm_groups: _NormGroups = 0

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        _require_whole_groups(self.norm_groups, *self.widths)
        return self


class MaskLayers(InstanceLayers):
    upsampled_width: Side
    threshold: Annotated[Fraction, Field(gt=0)]
    predictors: Annotated[int, Field(ge=1, le=8)]
    """How many heads' probabilities are averaged."""


class KeypointLayers(InstanceLayers):
    keypoints: Annotated[int, Field(gt=0, le=1024)]


class ImportedSpec(Spec):
    """Another framework's Faster, Mask, Keypoint or Cascade R-CNN."""

    family: Literal["faster-rcnn-fpn"]
    preprocessing: Preprocessing
    origin: Origin
    backbone: PyramidBackbone
    proposals: PyramidProposals
    roi_head: PyramidHead
    mask_head: MaskLayers | None = None
    keypoint_head: KeypointLayers | None = None
    category_ids: tuple[Annotated[int, Field(ge=0, lt=2**31)], ...] = ()
    """Each label's id in COCO results, if they do not count from 1."""

    @property
    def mask_rule(self) -> MaskRule | None:
        if self.mask_head is None:
            return None
        return MaskRule(self.mask_head.threshold, whole_pixels=self.origin == "torchvision")

    @property
    def coco_ids(self) -> Sequence[int]:
        return self.category_ids or super().coco_ids

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        strides = self.backbone.strides
        sizes, ratios = self.proposals.anchor_sizes, self.proposals.anchor_ratios
        if not len(sizes) == len(ratios) == len(strides):
            raise ValueError(f"anchor_sizes and anchor_ratios need {len(strides)} levels each")
        if len({len(s) * len(r) for s, r in zip(sizes, ratios, strict=True)}) > 1:
            raise ValueError("every level needs the same number of anchors")
        for name, pooling in self:
            if isinstance(pooling, Pooling) and len(set(strides[pooling.span])) < pooling.levels:
                raise ValueError(f"{name}.levels is more than the pyramid has at different strides")
        if len(self.coco_ids) != len(self.labels):
            raise ValueError("category_ids needs one id for each label")
        return self


def _require_whole_groups(groups: int, *widths: int) -> None:
    if groups and any(width % groups for width in widths):
        raise ValueError(f"its channels cannot be normalised in {groups} equal groups")
