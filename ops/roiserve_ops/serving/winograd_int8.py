"""A 3x3 convolution of bytes on a CPU, by Winograd's F(4x4, 3x3)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import dense, require_between, require_shape
from roiserve_ops.serving.quantised import QuantParams

CHANNEL_MULTIPLE = 32
_POINTS = 36
# The matrices G and B (transposed) of Lavin and Gray (2016). B has whole numbers, so it is exact.
_FILTER_TRANSFORM = (
    (1 / 4, 0, 0),
    *([point**power / -6 for power in range(3)] for point in (1, -1)),
    *([point**power / 24 for power in range(3)] for point in (2, -2)),
    (0, 0, 1),
)
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)


@dataclass(frozen=True)
class Filters:
    """Transformed weights, in the kernel's layout. They take eight times the bytes of int8's."""

    values: Tensor
    """int16 [outputs / 32, points, inputs / 2, 32, 2]"""
    scales: Tensor
    """[points, outputs]"""


def transform_filters(weight: Tensor) -> Filters:
    """Rounds weights [outputs, inputs, 3, 3] as finely as sums of 32 bits allow, for any input."""
    require_shape("weight", weight, "outputs", "inputs", 3, 3)
    outputs, inputs, _, _ = weight.shape
    if outputs % CHANNEL_MULTIPLE or inputs % CHANNEL_MULTIPLE:
        raise ValueError(f"the channels must be multiples of {CHANNEL_MULTIPLE}")
    of_filter, input_qparams = (
        torch.kron(one_axis, one_axis)
        for one_axis in map(torch.Tensor, (_FILTER_TRANSFORM, _INPUT_TRANSFORM))
    )
    points = (of_filter @ weight.float().flatten(0, 1).flatten(1).T).view(_POINTS, outputs, inputs)

    # The inputs span 255, with zero somewhere among them. Rounding may add a half to each weight.
    max_inputs = 255 * torch.maximum(
        input_qparams.clamp(min=0).sum(1), -input_qparams.clamp(max=0).sum(1)
    )
    max_sums = 0.999 * 2**31 / max_inputs - inputs / 2
    magnitudes = points.abs()
    scales = torch.maximum(magnitudes.sum(2) / max_sums[:, None], magnitudes.amax(2) / 32_767)
    scales = scales.clamp(min=1e-20)
    rounded = (points / scales[..., None]).round().to(torch.int16)
    in_groups = rounded.view(_POINTS, -1, CHANNEL_MULTIPLE, inputs // 2, 2)
    return Filters(in_groups.permute(1, 0, 3, 2, 4).contiguous(), scales)


def convolve(
    input: Tensor,
    filters: Filters,
    bias: Tensor,
    relu: bool,
    *,
    input_qparams: QuantParams,
    output_qparams: QuantParams,
) -> Tensor:
    """Convolves uint8 maps [N, C, H, W] with a padding of 1, into channels-last uint8."""
    require_shape("input", input, "N", 2 * filters.values.shape[2], "H", "W")
    require_shape("bias", bias, filters.scales.shape[1])
    require_between(0, 255, input_zero_point=input_qparams[1], result_zero_point=output_qparams[1])
    if input.dtype != torch.uint8 or not (input.is_cpu and filters.values.is_cpu and bias.is_cpu):
        raise ValueError("this convolution takes uint8 maps, on a CPU")
    images, _, height, width = input.shape
    output = torch.empty(images, height, width, len(bias), dtype=torch.uint8).permute(0, 3, 1, 2)
    scale, zero_point = output_qparams
    _native.kernels.winograd_bytes(
        dense(input, torch.uint8, channels_last=True),
        filters.values,
        filters.scales,
        bias.float() / scale + zero_point,
        input_qparams[1],
        input_qparams[0] / scale,
        zero_point if relu else 0,
        output,
    )
    return output
