"""The feature pyramid network (Lin et al., 2017, section 3)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.layers.conv import Conv, Int8, with_group_norm
from roiserve.spec import PyramidBackbone


class FeaturePyramidNetwork(nn.Module):
    """Merges the trunk's maps from the top down.

    It returns a level for each map, finest first, and one coarser level.
    """

    def __init__(self, widths: Sequence[int], settings: PyramidBackbone) -> None:
        super().__init__()

        def conv(inputs: int, kernel: int) -> nn.Module:
            plain = Conv(inputs, settings.channels, kernel, int8=Int8.INPUT)
            return with_group_norm(plain, settings.pyramid_norm_groups)

        self.growths = [coarse // fine for fine, coarse in pairwise(settings.strides)]
        self.lateral = nn.ModuleList(conv(width, 1) for width in widths)
        self.output = nn.ModuleList(conv(settings.channels, 3) for _ in widths)
        self.subsample: nn.Module = nn.MaxPool2d(1, 2)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        above = None
        for index in reversed(range(len(features))):
            merged = self.lateral[index](features[index], above)
            levels.insert(0, self.output[index](merged))
            if index:
                above = functional.interpolate(merged, scale_factor=self.growths[index - 1])
        return [*levels, self.subsample(levels[-1])]
