"""`Conv` in 8-bit integers on an x86 CPU. Every scale is fixed before the first image."""

from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from roiserve.models.layers.conv import Conv, Int8Mode
from roiserve.optimize.calibration import ActivationStatistics
from roiserve.optimize.onednn import has_onednn
from roiserve.optimize.operator_check import operator_check, require_close
from roiserve.optimize.packed_weights import PackedWeights, get_or_create_shared
from roiserve.optimize.winograd_int8 import WinogradInt8
from roiserve_ops.serving import quantised

_MAX_PAIR_SUM = 127
_MIN_SCALE = 1e-12


class QuantParams(NamedTuple):
    """An affine quantisation, in which the byte q stands for (q - zero_point) * scale."""

    scale: float
    zero_point: int

    @classmethod
    def from_range(cls, limits: Tensor) -> Self:
        """The quantiser that covers zero and `limits`, a least and a greatest value."""
        low, high = limits.tolist()
        scale = max((max(high, 0) - min(low, 0)) / 255, _MIN_SCALE)
        return cls(scale, round(-min(low, 0) / scale))

    def quantise(self, values: Tensor) -> "QuantisedTensor":
        return QuantisedTensor(quantised.quantise(values, self), self)


class QuantisedTensor(NamedTuple):
    """Feature maps in 8 bits."""

    values: Tensor
    """uint8 [N, C, H, W]"""
    quantiser: QuantParams

    def dequantise(self) -> Tensor:
        return (self.values.float() - self.quantiser.zero_point) * self.quantiser.scale


def quantise_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 weights, and each output channel's scale.

    Without VNNI, the products of two neighbouring channels are summed in 16 bits, and saturate.
    Halving the range of every weight avoids that; bounding each pair's sum does too, and keeps
    most of the eighth bit. Rounding may add 1 to a pair, and 128 * 255 still fits.
    """
    pairs = weight.unflatten(1, (-1, 2))
    reach = torch.maximum(pairs.clamp(min=0).sum(2), -pairs.clamp(max=0).sum(2))
    scales = (reach.amax((1, 2, 3)) / _MAX_PAIR_SUM).clamp(min=_MIN_SCALE)
    return (weight / scales.view(-1, 1, 1, 1)).round().to(torch.int8), scales


class Int8Conv(nn.Module):
    """A quantised `Conv`, with its residual sum and ReLU inside oneDNN's kernel."""

    def __init__(
        self, conv: Conv, statistics: ActivationStatistics, quantised_output: bool = False
    ) -> None:
        """With `quantised_output`, the output is a plain uint8 tensor over its own range.

        Any such input must span the input's limits, and any such residual the output's.
        """
        super().__init__()
        self._quantised_output = quantised_output
        self._input = QuantParams.from_range(statistics.input_limits)
        self._output = (
            QuantParams.from_range(statistics.output_limits)
            if quantised_output or conv.int8 is Int8Mode.INPUT_AND_OUTPUT
            else None
        )
        self._winograd = WinogradInt8.of(conv) if self._output else None
        self._activation = ("relu" if conv.relu else "none", (), "")
        self._geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        weight, scales = quantise_weights(conv.weight)
        self._weight_quantisers = (scales, torch.zeros_like(scales, dtype=torch.int64))
        # Rounding the weights shifts each output's mean, and the bias can take that back.
        rounding_error = (conv.weight - weight * scales.view(-1, 1, 1, 1)).sum((2, 3))
        input_means = statistics.input_means.view(conv.groups, -1, 1)
        by_group = rounding_error.unflatten(0, (conv.groups, -1)) @ input_means
        self._bias = cast(Tensor, conv.bias) + by_group.flatten()
        pack = torch.ops.onednn.qconv_prepack
        # Only whether there is a zero point matters to the layout.
        settings = (scales, 1.0, int(self._input.zero_point != 0), *self._geometry)
        self._packed_weights = get_or_create_shared(
            PackedWeights, pack, weight.contiguous(), *settings
        )

    def forward(
        self, input: Tensor | QuantisedTensor, residual: Tensor | QuantisedTensor | None = None
    ) -> Tensor | QuantisedTensor:
        if isinstance(residual, Tensor) and residual.dtype == torch.uint8 and self._output:
            residual = QuantisedTensor(residual, self._output)
        if isinstance(input, Tensor):
            is_bytes = input.dtype == torch.uint8
            input = QuantisedTensor(input, self._input) if is_bytes else self._input.quantise(input)
        values, quantiser = input
        if self._winograd and self._output and residual is None and self._winograd.suits(values):
            sums = self._winograd(values, quantiser, self._output)
            return sums if self._quantised_output else QuantisedTensor(sums, self._output)
        values = values.contiguous(memory_format=torch.channels_last)
        packed_weight = self._packed_weights.for_input(values)
        operands = (values, *quantiser, packed_weight, *self._weight_quantisers)
        output = None if isinstance(residual, Tensor) else self._output
        result = (*output, None) if output else (1.0, 0, torch.float32)
        operands_after = (self._bias, *self._geometry, *result)
        convolve = torch.ops.onednn.qconv2d_pointwise
        if residual is None:
            sums = convolve(*operands, *operands_after, *self._activation)
        else:
            added, added_quantiser = (
                (residual, (1.0, 0)) if isinstance(residual, Tensor) else residual
            )
            summing = (*added_quantiser, "sum", 1.0)
            sums = convolve.binary(*operands, added, *operands_after, *summing, *self._activation)
        if output:
            return sums if self._quantised_output else QuantisedTensor(sums, output)
        return self._output.quantise(sums) if self._output else sums


class FloatLayer(nn.Module):
    """A convolution that is too sensitive to quantise, among others that may hand it bytes."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, *operands: Tensor | QuantisedTensor | None) -> Tensor:
        output: Tensor = self.conv(*(as_floats(maps) for maps in operands if maps is not None))
        return output


class Int8Dequantise(nn.Module):
    """`Dequantise`, in a network that runs in int8."""

    def forward(self, maps: Tensor | QuantisedTensor) -> Tensor:
        return as_floats(maps)


@operator_check("int8")
def has_int8() -> bool:
    if not has_onednn():
        return False
    input, residual = (
        torch.rand(2, 16, 6, 5).contiguous(memory_format=torch.channels_last) for _ in range(2)
    )
    statistics = ActivationStatistics(
        torch.tensor([0.0, 1.0]), torch.tensor([0.0, 3.0]), torch.full((16,), 0.5)
    )
    quantised_residual = QuantParams.from_range(statistics.input_limits).quantise(residual)
    for int8, added in (
        (Int8Mode.INPUT, residual.clone()),
        (Int8Mode.INPUT_AND_OUTPUT, quantised_residual),
    ):
        plain = Conv(16, 16, 3, relu=True, int8=int8)
        in_int8 = Int8Conv(plain, statistics)
        require_close(as_floats(in_int8(input)), plain(input), tolerance=0.05)
        require_close(as_floats(in_int8(input, added)), plain(input, residual), tolerance=0.05)
    return True


def as_floats(maps: Tensor | QuantisedTensor) -> Tensor:
    return maps if isinstance(maps, Tensor) else maps.dequantise()
