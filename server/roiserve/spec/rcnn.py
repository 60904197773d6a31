"""The `model.json` of an R-CNN from torchvision, Detectron2 or MMDetection.

A field with a default came after format version 1.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from roiserve.core.masks import MaskPasteConfig
from roiserve.spec.common import (
    Count,
    Fraction,
    FrozenModel,
    NormGroups,
    Side,
    require_divisible_by_groups,
)
from roiserve.spec.imported import (
    CategoryIds,
    ImportedSpec,
    ListsByLevel,
    require_equal_anchor_counts,
)

DeltaWeights = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
Scoring = Literal["softmax", "sigmoid", "seesaw"]
_Widths = Annotated[tuple[Side, ...], Field(max_length=16)]


class RpnSpec(FrozenModel):
    """The region proposal network, with a list of anchor sizes and ratios for each level."""

    convolutions: Annotated[int, Field(ge=1, le=8)]
    anchor_sizes: ListsByLevel
    anchor_ratios: ListsByLevel
    pre_nms_top_n: Count
    post_nms_top_n: Count
    iou_threshold: Fraction
    min_score: Fraction
    min_side: NonNegativeFloat = 0
    width: Side | None = None
    """That of its convolutions, if it is not that of the maps."""
    first_level: NonNegativeInt = 0
    """The finest level that proposes."""

    @model_validator(mode="after")
    def _levels_agree(self) -> Self:
        require_equal_anchor_counts(self.anchor_sizes, self.anchor_ratios)
        if self.first_level >= len(self.anchor_sizes):
            raise ValueError("first_level leaves no level to propose")
        return self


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


class DeformablePoolingSpec(FrozenModel):
    """The layers with which each level shifts a region's bins, before pooling it again."""

    width: Side
    modulated: bool
    """Whether each bin also gets a weight."""


class BoxHeadSpec(PoolerSpec):
    convolutions: Annotated[int, Field(ge=0, le=8)]
    hidden_widths: _Widths
    delta_weights: DeltaWeights
    later_delta_weights: Annotated[tuple[DeltaWeights, ...], Field(max_length=7)] = ()
    """One entry for each stage of a cascade after the first."""
    convolution_width: Side = 256
    norm_groups: NormGroups = 0
    unused_classes: Annotated[int, Field(ge=0, le=20_000)] = 0
    """Classes that take part in the softmax, after the labelled ones, and are never reported."""
    res5: bool = False
    """Whether it runs a ResNet's last stage on each region and averages that, as C4 does."""
    scoring: Scoring = "softmax"
    unit_features: bool = False
    """Whether its classifier reads each region's features at unit length."""
    shared_deltas: bool = False
    """Whether all classes have the same box."""
    deformable_pooling: DeformablePoolingSpec | None = None

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        require_divisible_by_groups(self.norm_groups, self.convolution_width)
        return self


class InstanceHeadSpec(PoolerSpec):
    """What a mask head and a keypoint head have in common."""

    widths: _Widths
    """The output channels of each 3x3 convolution."""
    norm_groups: NormGroups = 0

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        require_divisible_by_groups(self.norm_groups, *self.widths)
        return self


class MaskScoringSpec(FrozenModel):
    """Mask Scoring R-CNN's head, which predicts each mask's IoU."""

    widths: Annotated[_Widths, Field(min_length=1)]
    hidden_widths: _Widths


class MaskHeadSpec(InstanceHeadSpec):
    upsampled_width: Side
    threshold: Annotated[Fraction, Field(gt=0)]
    predictors: Annotated[int, Field(ge=1, le=8)]
    """How many heads' probabilities are averaged."""
    unit_features: bool = False
    """Whether its classifier reads each pixel's features at unit length."""
    scoring: MaskScoringSpec | None = None


class KeypointHeadSpec(InstanceHeadSpec):
    keypoints: Annotated[int, Field(gt=0, le=1024)]


class RcnnSpec(ImportedSpec):
    """Another framework's Faster, Mask, Keypoint or Cascade R-CNN, with or without a pyramid."""

    family: Literal["faster-rcnn-fpn"]
    proposals: RpnSpec
    roi_head: BoxHeadSpec
    mask_head: MaskHeadSpec | None = None
    keypoint_head: KeypointHeadSpec | None = None
    category_ids: CategoryIds = ()

    @property
    def mask_rule(self) -> MaskPasteConfig | None:
        if self.mask_head is None:
            return None
        return MaskPasteConfig(
            self.mask_head.threshold, whole_pixels=self.conventions.whole_pixel_masks
        )

    @model_validator(mode="after")
    def _res5_stands_alone(self) -> Self:
        head = self.roi_head
        has_other_layers = head.convolutions or head.hidden_widths or head.later_delta_weights
        if head.res5 and (has_other_layers or self.keypoint_head):
            raise ValueError("a res5 head has no other layers, later stages or keypoint head")
        return self
