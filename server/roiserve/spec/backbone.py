"""The `backbone` section of an imported model's `model.json`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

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

    @property
    def has_own_pyramid(self) -> bool:
        """Whether we build a pyramid for it, which needs each map to be twice the next's size."""
        return self.trunk != EXPORTED and self.neck != NO_NECK

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        require_divisible_by_groups(self.norm_groups, 64, self.groups * self.width_per_group)
        require_divisible_by_groups(self.pyramid_norm_groups, self.channels)
        require_divisible_by_groups(self.extra_levels.norm_groups, self.channels)
        return self
