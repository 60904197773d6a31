"""The `model.json` of a RetinaNet from torchvision, Detectron2 or MMDetection."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from roiserve.spec.common import Count, FrozenModel, NormGroups, Side, require_divisible_by_groups
from roiserve.spec.imported import (
    CategoryIds,
    ImportedSpec,
    ListsByLevel,
    require_equal_anchor_counts,
)


class DenseProposalsSpec(FrozenModel):
    """The anchors on each level, and which of their boxes go on to suppression."""

    anchor_sizes: ListsByLevel
    anchor_ratios: ListsByLevel
    pre_nms_top_n: Count
    """The pairs of an anchor and a class that each level puts forward."""
    min_side: NonNegativeFloat

    @model_validator(mode="after")
    def _levels_agree(self) -> Self:
        require_equal_anchor_counts(self.anchor_sizes, self.anchor_ratios)
        return self


class DenseHeadSpec(FrozenModel):
    widths: Annotated[tuple[Side, ...], Field(max_length=16)]
    """The output channels of each 3x3 convolution, in either of its two towers."""
    norm_groups: NormGroups

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        require_divisible_by_groups(self.norm_groups, *self.widths)
        return self


class RetinaNetSpec(ImportedSpec):
    family: Literal["retinanet"]
    proposals: DenseProposalsSpec
    head: DenseHeadSpec
    category_ids: CategoryIds = ()
