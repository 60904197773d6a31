"""The neck of the models that we train, which merges a trunk's last three maps into one."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.conv import Conv, Int8Mode


class NeckMaps(NamedTuple):
    """What the neck of a model with masks gives."""

    merged: Tensor
    """For the boxes, as from `SingleLevelNeck`."""
    fine: Tensor
    """For the masks: [N, FINE_WIDTH, H / FINE_STRIDE, W / FINE_STRIDE]."""


def _conv_with_norm(
    inputs: int, outputs: int, int8: Int8Mode = Int8Mode.UNQUANTISED
) -> nn.Sequential:
    # Group normalisation looks at one image, so an answer cannot depend on its batch-mates.
    return nn.Sequential(Conv(inputs, outputs, 1, int8=int8), nn.GroupNorm(outputs // 16, outputs))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow = Conv(width, width // 2, 1, relu=True)
        self.mix = Conv(width // 2, width // 2, 3, relu=True)
        self.widen = _conv_with_norm(width // 2, width)
        nn.init.constant_(self.widen.get_parameter("1.weight"), 0.3)  # starts near the identity

    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input + self.widen(self.mix(self.narrow(input))))


class SingleLevelNeck(nn.Module):
    """Merges C3, C4 and C5 into one map [N, WIDTH, H / STRIDE, W / STRIDE]."""

    WIDTH = 256
    STRIDE = 16

    def __init__(self, trunk_maps: Sequence[ShapeSpec]) -> None:
        super().__init__()
        c3, c4, c5 = trunk_maps[-3:]
        self.c3 = _conv_with_norm(c3.channels, 64, Int8Mode.INPUT)
        self.c3_down = nn.Conv2d(64, self.WIDTH, 2, stride=2)
        self.c4 = _conv_with_norm(c4.channels, self.WIDTH, Int8Mode.INPUT)
        self.c5 = _conv_with_norm(c5.channels, self.WIDTH, Int8Mode.INPUT)
        self.scene = nn.Linear(self.WIDTH, self.WIDTH)
        self.coarse = nn.Sequential(_Residual(self.WIDTH), _Residual(self.WIDTH))
        self.merged = nn.Sequential(_Residual(self.WIDTH), _Residual(self.WIDTH))

    def forward(self, features: Sequence[Tensor]) -> Tensor | NeckMaps:
        return self.merge(features)

    def merge(self, features: Sequence[Tensor]) -> Tensor:
        c3, c4, c5 = features[-3:]
        coarse = self.c5(c5).relu()
        coarse = self.coarse(coarse + self.scene(coarse.mean((2, 3)))[:, :, None, None])
        fine = self.c3_down(self.c3(c3).relu())
        summed = fine + self.c4(c4) + functional.interpolate(coarse, scale_factor=2)
        merged: Tensor = self.merged(summed.relu())
        return merged


class MaskNeck(SingleLevelNeck):
    """A neck that also gives a finer map, since outlines need more detail than boxes."""

    FINE_WIDTH = 64
    FINE_STRIDE = 8

    def __init__(self, trunk_maps: Sequence[ShapeSpec]) -> None:
        super().__init__(trunk_maps)
        c3, c4, _ = trunk_maps[-3:]
        self.fine_c3 = _conv_with_norm(c3.channels, self.FINE_WIDTH, Int8Mode.INPUT)
        self.fine_c4 = _conv_with_norm(c4.channels, self.FINE_WIDTH, Int8Mode.INPUT)
        self.fine_merged = _conv_with_norm(self.WIDTH, self.FINE_WIDTH)
        self.fine = _Residual(self.FINE_WIDTH)

    def forward(self, features: Sequence[Tensor]) -> NeckMaps:
        c3, c4, _ = features[-3:]
        merged = self.merge(features)
        context = self.fine_c4(c4) + self.fine_merged(merged)
        summed = self.fine_c3(c3) + functional.interpolate(context, scale_factor=2)
        return NeckMaps(merged, self.fine(summed.relu()))
