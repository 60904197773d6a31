"""The `model.json` of an R-CNN from torchvision, Detectron2 or MMDetection.

A field with a default came with format version 2.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from roiserve.core.masks import MaskPasteConfig
from roiserve.spec.common import Count, Fraction, FrozenModel, Side, Spec
from roiserve.spec.conventions import CONVENTIONS, Conventions, Origin
from roiserve.spec.two_stage import PositiveFloats, Preprocessing

DeltaWeights = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
EXPORTED = "exported"
"""The trunk of a backbone that exists only in the folder's ONNX graph, its neck included."""
_MAX_LEVELS = 16
_NormGroups = Annotated[int, Field(ge=0, le=8192)]
"""The groups of a part's GroupNorm layers. Zero means that it has none."""


class BackboneSpec(FrozenModel):
    """A trunk and a neck, by their names in `models/backbones/registry.py`, and their settings."""

    trunk: str
    stride_in_1x1: bool
    groups: Side = 1
    width_per_group: Side = 64
    norm_groups: _NormGroups = 0
    pyramid_norm_groups: _NormGroups = 0
    channels: Side = 256
    exported_strides: tuple[Side, ...] = ()
    neck: str = Field(default="fpn", exclude_if=lambda neck: neck == "fpn")
    """Left out where it is the default, so that earlier releases can read such a folder."""

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        _require_divisible_by_groups(self.norm_groups, 64, self.groups * self.width_per_group)
        _require_divisible_by_groups(self.pyramid_norm_groups, self.channels)
        return self


class RpnSpec(FrozenModel):
    """The region proposal network, with a list of anchor sizes and ratios for each level."""

    convolutions: Annotated[int, Field(ge=1, le=8)]
    anchor_sizes: Annotated[tuple[PositiveFloats, ...], Field(max_length=_MAX_LEVELS)]
    anchor_ratios: Annotated[tuple[PositiveFloats, ...], Field(max_length=_MAX_LEVELS)]
    pre_nms_top_n: Count
    post_nms_top_n: Count
    iou_threshold: Fraction
    min_score: Fraction
    min_side: NonNegativeFloat = 0


class PoolerSpec(FrozenModel):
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
    def pooled_levels(self) -> slice:
        """The levels that it pools from, as a slice of the pyramid."""
        return slice(self.first_level, self.first_level + self.levels)


class BoxHeadSpec(PoolerSpec):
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
        _require_divisible_by_groups(self.norm_groups, self.convolution_width)
        return self


class InstanceHeadSpec(PoolerSpec):
    """What a mask head and a keypoint head have in common."""

    widths: Annotated[tuple[Side, ...], Field(max_length=16)]
    """The output channels of each 3x3 convolution."""
    norm_groups: _NormGroups = 0

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        _require_divisible_by_groups(self.norm_groups, *self.widths)
        return self


class MaskHeadSpec(InstanceHeadSpec):
    upsampled_width: Side
    threshold: Annotated[Fraction, Field(gt=0)]
    predictors: Annotated[int, Field(ge=1, le=8)]
    """How many heads' probabilities are averaged."""


class KeypointHeadSpec(InstanceHeadSpec):
    keypoints: Annotated[int, Field(gt=0, le=1024)]


class RcnnSpec(Spec):
    """Another framework's Faster, Mask, Keypoint or Cascade R-CNN."""

    family: Literal["faster-rcnn-fpn"]
    preprocessing: Preprocessing
    origin: Origin
    backbone: BackboneSpec
    proposals: RpnSpec
    roi_head: BoxHeadSpec
    mask_head: MaskHeadSpec | None = None
    keypoint_head: KeypointHeadSpec | None = None
    category_ids: tuple[Annotated[int, Field(ge=0, lt=2**31)], ...] = ()
    """Each label's id in COCO results, if they do not count from 1."""

    @property
    def conventions(self) -> Conventions:
        return CONVENTIONS[self.origin]

    @property
    def mask_rule(self) -> MaskPasteConfig | None:
        if self.mask_head is None:
            return None
        return MaskPasteConfig(
            self.mask_head.threshold, whole_pixels=self.conventions.whole_pixel_masks
        )

    @property
    def coco_ids(self) -> Sequence[int]:
        return self.category_ids or super().coco_ids

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        levels = zip(self.proposals.anchor_sizes, self.proposals.anchor_ratios, strict=False)
        if len({len(sizes) * len(ratios) for sizes, ratios in levels}) > 1:
            raise ValueError("every level needs the same number of anchors")
        if len(self.coco_ids) != len(self.labels):
            raise ValueError("category_ids needs one id for each label")
        return self


def _require_divisible_by_groups(groups: int, *widths: int) -> None:
    if groups and any(width % groups for width in widths):
        raise ValueError(f"its channels cannot be normalised in {groups} equal groups")
