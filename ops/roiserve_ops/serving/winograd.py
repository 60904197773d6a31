"""A 3x3 convolution on a CPU, by Winograd's F(4x4, 3x3)."""

import math

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import dense, require_shape

CHANNEL_MULTIPLE = 32
_TILE, _POINTS, _GROUP = 4, 36, 16
_NEAR, _FAR = math.sqrt(0.5), math.sqrt(2)
# The matrix G of Lavin and Gray (2016), for the points that winograd.cpp uses.
_FILTER_TRANSFORM = (
    (1, 0, 0),
    *([point**power / -1.5 for power in range(3)] for point in (_NEAR, -_NEAR)),
    *([point**power / 6 for power in range(3)] for point in (_FAR, -_FAR)),
    (0, 0, 1),
)


def transform_filters(weight: Tensor) -> Tensor:
    """Turns weights [outputs, inputs, 3, 3] into the kernel's filters, of four times the size."""
    require_shape("weight", weight, "outputs", "inputs", 3, 3)
    if weight.shape[0] % CHANNEL_MULTIPLE or weight.shape[1] % CHANNEL_MULTIPLE:
        raise ValueError(f"the channels must be multiples of {CHANNEL_MULTIPLE}")
    one_axis = torch.tensor(_FILTER_TRANSFORM, dtype=torch.float32)
    by_group = weight.float().unflatten(0, (-1, _GROUP)).flatten(3).permute(3, 0, 2, 1)
    points: Tensor = torch.kron(one_axis, one_axis) @ by_group.flatten(1)
    return points.view(_POINTS, *by_group.shape[1:])


def count_tiles(input: Tensor) -> int:
    """The units of work in maps [N, C, H, W]."""
    images, _, height, width = input.shape
    return images * math.ceil(height / _TILE) * math.ceil(width / _TILE)


def convolve(input: Tensor, filters: Tensor, bias: Tensor, slope: float) -> Tensor:
    """Convolves maps [N, C, H, W] with a padding of 1, into channels-last float32.

    Args:
        filters: From `transform_filters`.
        slope: Of a leaky ReLU on the result. 0 gives a ReLU, and 1 gives no activation.
    """
    require_shape("input", input, "N", "C", "H", "W")
    images, channels, height, width = input.shape
    require_shape("filters", filters, _POINTS, "groups", channels, _GROUP)
    require_shape("bias", bias, filters.shape[1] * _GROUP)
    if channels % CHANNEL_MULTIPLE or len(bias) % CHANNEL_MULTIPLE:
        raise ValueError(f"the channels must be multiples of {CHANNEL_MULTIPLE}")
    if not (input.is_cpu and filters.is_cpu and bias.is_cpu):
        raise ValueError("this convolution runs only on a CPU")
    output = torch.empty(images, height, width, len(bias), dtype=torch.float32).permute(0, 3, 1, 2)
    input = dense(input, torch.float32, channels_last=True)
    _native.kernels.winograd(input, filters, dense(bias, torch.float32), slope, output)
    return output
