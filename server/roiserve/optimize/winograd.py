"""3x3 convolutions in float32 on our own Winograd kernel, which oneDNN lacks."""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.layers.conv import Conv
from roiserve.optimize.onednn import OneDnnConv
from roiserve.optimize.operator_check import operator_check, require_close
from roiserve.optimize.packed_weights import get_or_create_shared
from roiserve_ops.serving import winograd

# A thread reads all of the filters, which takes longer than the products of fewer tiles would.
_MIN_TILES_PER_THREAD = 16
# Transformed, this many filters take 38 MB. More are worth their memory only on a large map.
_MANY_FILTERS, _MIN_TILES_FOR_MANY = 512 * 512, 128
_MIN_OUTPUTS = winograd.CHANNEL_MULTIPLE // 2  # the rest are padding


class WinogradConv(nn.Module):
    """A `Conv` with a quarter of the products. Small maps and residual sums go to `direct`."""

    def __init__(self, conv: Conv, direct: OneDnnConv) -> None:
        super().__init__()
        self._outputs, padding = conv.out_channels, -conv.out_channels % winograd.CHANNEL_MULTIPLE
        self._weight = direct.weight
        self._bias = functional.pad(cast(Tensor, conv.bias).data, (0, padding))
        self._slope = conv.negative_slope if conv.relu else 1.0
        self._sums_last = conv.residual_last or not conv.relu
        self._direct = direct.forward
        has_many_filters = conv.in_channels * conv.out_channels > _MANY_FILTERS
        self._min_tiles = _MIN_TILES_FOR_MANY if has_many_filters else 0

    @cached_property
    def _filters(self) -> Tensor:
        """Made at warm-up, and only if the maps are large enough to need them."""
        return get_or_create_shared(_transform_padded, self._weight, len(self._bias))

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        min_tiles = max(self._min_tiles, _MIN_TILES_PER_THREAD * torch.get_num_threads())
        if winograd.count_tiles(input) < min_tiles or not (residual is None or self._sums_last):
            return self._direct(input, residual)
        output = winograd.convolve(input, self._filters, self._bias, self._slope)
        if len(self._bias) > self._outputs:
            output = output[:, : self._outputs].contiguous(memory_format=torch.channels_last)
        return output if residual is None else output.add_(residual)


def _transform_padded(weight: Tensor, outputs: int) -> Tensor:
    padding = (0, 0, 0, 0, 0, 0, 0, outputs - len(weight))
    return winograd.transform_filters(functional.pad(weight, padding))


def suits_winograd(conv: Conv) -> bool:
    return (
        (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and conv.weight.dtype == torch.float32
        and conv.in_channels % winograd.CHANNEL_MULTIPLE == 0
        and conv.out_channels >= _MIN_OUTPUTS
        and has_winograd()
    )


@operator_check("Winograd's convolution")
def has_winograd() -> bool:
    plain, input = Conv(32, 64, 3, relu=True), torch.randn(2, 32, 9, 14)
    filters = winograd.transform_filters(plain.weight)
    actual = winograd.convolve(input, filters, cast(Tensor, plain.bias), slope=0)
    require_close(actual, plain(input), tolerance=1e-4)
    return True
