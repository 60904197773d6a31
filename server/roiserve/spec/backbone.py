"""The `backbone` section of an imported model's `model.json`."""

from operator import mod
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from roiserve.spec.common import FrozenModel, NormGroups, Side, require_divisible_by_groups

EXPORTED = "exported"
"""The trunk of a backbone that exists only in the folder's ONNX graph, its neck included."""
NO_NECK = "none"
"""The neck of a backbone that gives its trunk's last map as it is, as C4 and DC5 do."""


class DeformableSpec(FrozenModel):
    """Which of a ResNet's stages have a deformable 3x3 convolution in each block, and its kind."""

    stages: tuple[Annotated[int, Field(ge=1, le=4)], ...]
    offset_groups: Annotated[int, Field(ge=1, le=64)]
    modulated: bool
    """Whether each sample also has a weight, as in version 2."""


class ExtraLevelsSpec(FrozenModel):
    """The levels that a pyramid adds above its coarsest map, each at twice the last's stride."""

    count: Annotated[int, Field(ge=0, le=4)] = 1
    source: Literal["subsample", "trunk", "lateral", "output"] = "subsample"
    """What the first one's convolution reads. With `subsample`, there are no convolutions."""
    relu: bool = False
    """Whether a ReLU comes before each convolution but the first."""
    norm_groups: NormGroups = 0


class StagesSpec(FrozenModel):
    """The sizes of a Swin or a ConvNeXt. Its lists have an entry for each stage."""

    widths: Annotated[tuple[Side, ...], Field(min_length=1, max_length=4)]
    hidden_widths: tuple[Annotated[int, Field(gt=0, le=32_768)], ...]
    """Those inside each block's MLP."""
    depths: tuple[Annotated[int, Field(gt=0, le=100)], ...]
    output_norms: tuple[Annotated[int, Field(ge=0, le=3)], ...]
    """The stages, from 0, whose maps are normalised for the neck."""
    epsilon: PositiveFloat
    """That of layer normalisation."""

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        if not len(self.widths) == len(self.hidden_widths) == len(self.depths):
            raise ValueError("widths, hidden_widths and depths need an entry for each stage")
        return self


class SwinSpec(StagesSpec):
    heads: tuple[Side, ...]
    window: Annotated[int, Field(gt=0, le=24)]
    shifts_single_window: bool
    """Whether to shift along a side that one window covers. MMDetection does; torchvision not."""
    patch_norm: bool = True
    """Whether patches are normalised as they are embedded and merged."""
    attention_scale: PositiveFloat | None = None
    """None means one over the root of a head's width."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if len(self.heads) != len(self.widths) or any(map(mod, self.widths, self.heads)):
            raise ValueError("each stage needs a number of heads that divides its width")
        return self


class ConvNeXtSpec(StagesSpec):
    downsample_epsilon: PositiveFloat
    """That of the normalisation between stages."""


class BackboneSpec(FrozenModel):
    """A trunk and a neck, by their names in `models/backbones/registry.py`, and their settings."""

    trunk: str
    stride_in_1x1: bool
    groups: Side = 1
    width_per_group: Side = 64
    norm_groups: NormGroups = 0
    pyramid_norm_groups: NormGroups = 0
    channels: Side = 256
    exported_strides: tuple[Side, ...] = ()
    neck: str = "fpn"
    stages: Literal[3, 4] = 4
    """How many of a ResNet's stages it has. C4 leaves the last to its box head."""
    dilated: bool = False
    """Whether a ResNet's fourth stage is dilated, and keeps the third's stride, as in DC5."""
    deformable: DeformableSpec | None = None
    first_map: Annotated[int, Field(ge=0, le=7)] = 0
    """The finest of the trunk's maps that a pyramid takes."""
    extra_levels: ExtraLevelsSpec = ExtraLevelsSpec()
    exported_activations_per_pixel: Annotated[int, Field(gt=0, le=1_000_000)] | None = None
    """The memory that an exported backbone took at its import, in values for each pixel."""
    swin: SwinSpec | None = None
    convnext: ConvNeXtSpec | None = None

    @property
    def halves_exactly(self) -> bool:
        """Whether each map must be twice the next's size, as in our pyramid, Swin and ConvNeXt."""
        return bool(self.swin or self.convnext) or (self.trunk != EXPORTED and self.neck != NO_NECK)

    @model_validator(mode="after")
    def _trunk_has_its_section(self) -> Self:
        for name, section in (("swin", self.swin), ("convnext", self.convnext)):
            if (self.trunk == name) != (section is not None):
                raise ValueError(f"the trunk {name} and the section {name} go together")
        return self

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        require_divisible_by_groups(self.norm_groups, 64, self.groups * self.width_per_group)
        require_divisible_by_groups(self.pyramid_norm_groups, self.channels)
        require_divisible_by_groups(self.extra_levels.norm_groups, self.channels)
        return self
