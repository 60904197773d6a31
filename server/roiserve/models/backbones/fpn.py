"""The feature pyramid network (Lin et al., 2017, section 3), and PANet's (Liu et al., 2018)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.backbones.base import NeckEntry, Shapes, ShapeSpec
from roiserve.models.layers.conv import Conv, Int8Mode, with_group_norm
from roiserve.spec import BackboneSpec


class FeaturePyramidNetwork(nn.Module):
    """Merges the trunk's maps from the top down.

    It returns a level for each map that it takes, finest first, and then its extra levels.
    """

    def __init__(self, trunk_maps: Sequence[ShapeSpec], spec: BackboneSpec) -> None:
        super().__init__()
        self.first_map, self.extra_levels = spec.first_map, spec.extra_levels
        maps, width, groups = trunk_maps[spec.first_map :], spec.channels, spec.pyramid_norm_groups
        self.upscales = [coarse.stride // fine.stride for fine, coarse in pairwise(maps)]
        self.lateral = nn.ModuleList(_conv(level.channels, width, 1, 1, groups) for level in maps)
        self.output = nn.ModuleList(_conv(width, width, 3, 1, groups) for _ in maps)
        self.extra = nn.ModuleList(
            _extra_level(index, maps[-1], spec) for index in range(spec.extra_levels.count)
        )

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        features = features[self.first_map :]
        levels: list[Tensor] = []
        above = None
        for index in reversed(range(len(features))):
            merged = self.lateral[index](features[index], above)
            if above is None:
                top_lateral = merged
            levels.insert(0, self.output[index](merged))
            if index:
                above = functional.interpolate(merged, scale_factor=self.upscales[index - 1])
        levels = self._refine(levels)

        sources = {"trunk": features[-1], "lateral": top_lateral}
        below = sources.get(self.extra_levels.source, levels[-1])
        for layer in self.extra:
            levels.append(layer(below))
            below = levels[-1].relu() if self.extra_levels.relu else levels[-1]
        return levels

    def _refine(self, levels: list[Tensor]) -> list[Tensor]:
        """What a subclass does with the merged levels, before the extra ones are added."""
        return levels


class PathAggregationNetwork(FeaturePyramidNetwork):
    """A pyramid that then merges its levels again, from the bottom up."""

    def __init__(self, trunk_maps: Sequence[ShapeSpec], spec: BackboneSpec) -> None:
        super().__init__(trunk_maps, spec)
        width, groups = spec.channels, spec.pyramid_norm_groups
        self.downsample = nn.ModuleList(_conv(width, width, 3, 2, groups) for _ in self.upscales)
        self.aggregate = nn.ModuleList(_conv(width, width, 3, 1, groups) for _ in self.upscales)

    def _refine(self, levels: list[Tensor]) -> list[Tensor]:
        below, refined = levels[0], [levels[0]]
        for index, level in enumerate(levels[1:]):
            below = self.downsample[index](below, level)
            refined.append(self.aggregate[index](below))
        return refined


def _conv(inputs: int, outputs: int, kernel: int, stride: int, norm_groups: int) -> nn.Module:
    return with_group_norm(Conv(inputs, outputs, kernel, stride, int8=Int8Mode.INPUT), norm_groups)


def _extra_level(index: int, coarsest_map: ShapeSpec, spec: BackboneSpec) -> nn.Module:
    extra = spec.extra_levels
    if extra.source == "subsample":
        return nn.MaxPool2d(1, 2)
    inputs = coarsest_map.channels if extra.source == "trunk" and not index else spec.channels
    return _conv(inputs, spec.channels, 3, 2, extra.norm_groups)


def _levels(trunk_maps: Sequence[ShapeSpec], spec: BackboneSpec) -> tuple[ShapeSpec, ...]:
    strides = [level.stride for level in trunk_maps[spec.first_map :]]
    for _ in range(spec.extra_levels.count):
        strides.append(2 * strides[-1])
    return tuple(ShapeSpec(stride, spec.channels) for stride in strides)


def _layer_lists(shapes: Shapes) -> set[str]:
    return {name.partition(".")[0] for name in shapes} - {"extra"}


FPN = NeckEntry(
    build=FeaturePyramidNetwork,
    maps=_levels,
    recognise=lambda shapes: _layer_lists(shapes) == {"lateral", "output"},
)
PAFPN = NeckEntry(
    build=PathAggregationNetwork,
    maps=_levels,
    recognise=lambda shapes: (
        _layer_lists(shapes) == {"lateral", "output", "downsample", "aggregate"}
    ),
)
