"""The `model.json` of a two-stage model that is trained here."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat

from roiserve.core.masks import MaskPasteConfig
from roiserve.images.size_policy import Resizing, SizePolicy
from roiserve.spec.common import Count, Fraction, FrozenModel, Side, Spec

TrainedFamily = Literal["rfcn", "deformable-rfcn", "faster-rcnn"]

PositiveFloats = Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=64)]


class Preprocessing(FrozenModel):
    letterbox_value: ClassVar[float | None] = None
    """Otherwise an image is centred on a canvas of this value, after normalisation."""

    short_side: Side
    long_side: Side
    canvas_step: Annotated[Side, Field(multiple_of=32)]
    reduced_decoding: bool
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    resizing: Resizing = "roiserve"

    @property
    def sizing(self) -> SizePolicy:
        sides = (self.short_side, self.long_side, self.canvas_step)
        return SizePolicy(*sides, self.reduced_decoding, self.resizing)


class BackboneSource(FrozenModel):
    """A safetensors file on the Hugging Face hub that holds a ResNet-50 under `prefix`."""

    repository: str
    revision: str
    file: str
    prefix: str
    sha256: str


class SingleLevelRpnSpec(FrozenModel):
    anchor_sizes: PositiveFloats
    anchor_ratios: PositiveFloats
    pre_nms_top_n: Count
    post_nms_top_n: Count
    iou_threshold: Fraction


class LightMaskHeadSpec(FrozenModel):
    """The mask head that `train --masks` adds."""

    threshold: Annotated[Fraction, Field(gt=0)]


class TrainedSpec(Spec):
    """A model that `roiserve train` makes."""

    family: TrainedFamily
    preprocessing: Preprocessing
    backbone: BackboneSource | None
    """None if the ResNet-50 was trained too, and so lies in the folder."""
    proposals: SingleLevelRpnSpec
    mask_head: LightMaskHeadSpec | None = None

    @property
    def mask_rule(self) -> MaskPasteConfig | None:
        if self.mask_head is None:
            return None
        return MaskPasteConfig(self.mask_head.threshold, whole_pixels=False)
