"""What the `model.json` of any model from torchvision, Detectron2 or MMDetection has."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, NonNegativeFloat, model_validator

from roiserve.images.size_policy import SizePolicy, UnresizedSizePolicy
from roiserve.spec.backbone import BackboneSpec
from roiserve.spec.common import Fraction, FrozenModel, Side, Spec
from roiserve.spec.conventions import CONVENTIONS, Conventions, Origin
from roiserve.spec.two_stage import PositiveFloats, Preprocessing

PYRAMID_STEP = 32
"""A pyramid's canvas must be a multiple of this, so that each map is twice the size of the next."""
CategoryIds = tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]
"""Each label's id in COCO results. Empty means that they count from 1."""
ListsByLevel = Annotated[tuple[PositiveFloats, ...], Field(max_length=16)]


class ImportedPreprocessing(Preprocessing):
    canvas_step: Side
    resizes: bool = True
    """Otherwise an image keeps its size, and the two sides are the limit on that."""

    @property
    def sizing(self) -> SizePolicy:
        policy = SizePolicy if self.resizes else UnresizedSizePolicy
        sides = (self.short_side, self.long_side, self.canvas_step)
        return policy(*sides, self.reduced_decoding, self.resizing)


class SoftNmsSpec(FrozenModel):
    """Soft-NMS (Bodla et al., 2017), which lowers an overlapped box's score instead."""

    sigma: NonNegativeFloat
    """That of the Gaussian rule. Zero means the linear rule."""


class ImportedSpec(Spec):
    preprocessing: ImportedPreprocessing
    origin: Origin
    backbone: BackboneSpec
    soft_nms: SoftNmsSpec | None = None
    min_candidate_score: Annotated[Fraction, Field(gt=0)] | None = None
    """What a box must score before Soft-NMS or mask scoring. None means `thresholds.min_score`."""
    if TYPE_CHECKING:  # each family declares it, in the place that stored digests expect
        category_ids: CategoryIds

    @property
    def conventions(self) -> Conventions:
        return CONVENTIONS[self.origin]

    @property
    def coco_ids(self) -> Sequence[int]:
        return self.category_ids or super().coco_ids

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.backbone.halves_exactly and self.preprocessing.canvas_step % PYRAMID_STEP:
            raise ValueError(f"preprocessing.canvas_step must be a multiple of {PYRAMID_STEP}")
        if len(self.coco_ids) != len(self.labels):
            raise ValueError("category_ids needs one id for each label")
        return self


def require_equal_anchor_counts(sizes: ListsByLevel, ratios: ListsByLevel) -> None:
    counts = {math.prod(map(len, level)) for level in zip(sizes, ratios, strict=False)}
    if len(counts) > 1:
        raise ValueError("every level needs the same number of anchors")
