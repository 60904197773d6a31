"""A convolution that knows what follows it, so that the two can run as one kernel."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional


class Int8Mode(Enum):
    """How much of a convolution is quantised, when its model runs in int8."""

    UNQUANTISED = auto()
    INPUT = auto()
    INPUT_AND_OUTPUT = auto()
    """The output too, which only convolutions that quantise their input may then read."""


class ReluConv(nn.Conv2d):
    """Any convolution that applies its own ReLU."""

    relu: bool


class Conv(ReluConv):
    """A square, padded convolution; then a residual sum, if given one; then ReLU, if asked."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        *,
        padding: int | None = None,
        dilation: int = 1,
        groups: int = 1,
        relu: bool = False,
        negative_slope: float = 0.0,
        residual_last: bool = False,
        int8: Int8Mode = Int8Mode.UNQUANTISED,
    ) -> None:
        """`negative_slope` makes the ReLU leaky. `residual_last` moves the sum after the ReLU."""
        padding = dilation * (kernel // 2) if padding is None else padding
        super().__init__(inputs, outputs, kernel, stride, padding, dilation, groups)
        self.relu, self.negative_slope, self.int8 = relu, negative_slope, int8
        self.residual_last = residual_last

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolves [N, C, H, W]. The result may overwrite `residual`, unless it is added last."""
        output = super().forward(input)
        if residual is None:
            return apply_relu(output, self.relu, self.negative_slope)
        if self.residual_last:
            return apply_relu(output, self.relu, self.negative_slope) + residual
        output += residual
        return apply_relu(output, self.relu, self.negative_slope)


class GroupNormConv(nn.Module):
    """A convolution with group normalisation, which cannot be folded, before its sum and ReLU."""

    def __init__(self, conv: ReluConv, norm_groups: int) -> None:
        """Takes over the convolution's ReLU."""
        super().__init__()
        self.conv, self.norm = conv, nn.GroupNorm(norm_groups, conv.out_channels)
        self.relu, conv.relu = conv.relu, False
        if isinstance(conv, Conv) and conv.int8 is Int8Mode.INPUT_AND_OUTPUT:
            conv.int8 = Int8Mode.INPUT

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        output = self.norm(self.conv(input))
        return apply_relu(
            output if residual is None else output + residual, self.relu, negative_slope=0
        )


class Dequantise(nn.Identity):
    """Marks where the bytes of an `INPUT_AND_OUTPUT` convolution must become floats again."""


def with_group_norm(conv: ReluConv, norm_groups: int) -> nn.Module:
    """The convolution with group normalisation, or as it is if `norm_groups` is zero."""
    return GroupNormConv(conv, norm_groups) if norm_groups else conv


def convolution_stack(widths: Sequence[int], norm_groups: int = 0) -> nn.Sequential:
    """3x3 convolutions with ReLU, from each of the widths to the next."""
    convolutions = (Conv(*pair, 3, relu=True, int8=Int8Mode.INPUT) for pair in pairwise(widths))
    return nn.Sequential(*(with_group_norm(conv, norm_groups) for conv in convolutions))


def apply_relu(maps: Tensor, relu: bool, negative_slope: float) -> Tensor:
    """Applies ReLU in place if `relu` is set. `negative_slope` is its slope below zero."""
    if not relu:
        return maps
    return (
        functional.leaky_relu(maps, negative_slope, inplace=True)
        if negative_slope
        else maps.relu_()
    )
