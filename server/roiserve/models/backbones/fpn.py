"""The feature pyramid network (Lin et al., 2017, section 3)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.backbones.base import NeckEntry, ShapeSpec
from roiserve.models.layers.conv import Conv, Int8Mode, with_group_norm
from roiserve.spec import BackboneSpec


class FeaturePyramidNetwork(nn.Module):
    """Merges the trunk's maps from the top down.

    It returns a level for each map, finest first, and one coarser level.
    """

    def __init__(self, trunk_maps: Sequence[ShapeSpec], spec: BackboneSpec) -> None:
        super().__init__()

        def conv(inputs: int, kernel: int) -> nn.Module:
            plain = Conv(inputs, spec.channels, kernel, int8=Int8Mode.INPUT)
            return with_group_norm(plain, spec.pyramid_norm_groups)

        self.upscales = [coarse.stride // fine.stride for fine, coarse in pairwise(trunk_maps)]
        self.lateral = nn.ModuleList(conv(level.channels, 1) for level in trunk_maps)
        self.output = nn.ModuleList(conv(spec.channels, 3) for _ in trunk_maps)
        self.subsample: nn.Module = nn.MaxPool2d(1, 2)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        above = None
        for index in reversed(range(len(features))):
            merged = self.lateral[index](features[index], above)
            levels.insert(0, self.output[index](merged))
            if index:
                above = functional.interpolate(merged, scale_factor=self.upscales[index - 1])
        return [*levels, self.subsample(levels[-1])]


def _levels(trunk_maps: Sequence[ShapeSpec], spec: BackboneSpec) -> tuple[ShapeSpec, ...]:
    strides = [level.stride for level in trunk_maps]
    return tuple(ShapeSpec(stride, spec.channels) for stride in [*strides, 2 * strides[-1]])


FPN = NeckEntry(
    build=FeaturePyramidNetwork,
    maps=_levels,
    recognise=lambda shapes: any(name.startswith("lateral.") for name in shapes),
)
