"""3x3 convolutions in float32 on our own Winograd kernel, which oneDNN lacks."""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from roiserve.models.layers.conv import Conv
from roiserve.optimize.onednn import OneDnnConv
from roiserve.optimize.operator_check import operator_check, require_close
from roiserve.optimize.packed_weights import get_or_create_shared
from roiserve_ops.serving import winograd

# A thread reads all of the filters, which takes longer than the products of fewer tiles would.
_MIN_TILES_PER_THREAD = 16
_MAX_FILTERS = 512 * 512  # transformed, this many take 38 MB


class WinogradConv(nn.Module):
    """A `Conv` with a quarter of the products. Small maps and residual sums go to `direct`."""

    def __init__(self, conv: Conv, direct: OneDnnConv) -> None:
        super().__init__()
        self._weight, self._bias = direct.weight, cast(Tensor, conv.bias).data
        self._slope = conv.negative_slope if conv.relu else 1.0
        self._sums_last = conv.residual_last or not conv.relu
        self._direct = direct.forward

    @cached_property
    def _filters(self) -> Tensor:
        """Made at warm-up, and only if the maps are large enough to need them."""
        return get_or_create_shared(winograd.transform_filters, self._weight)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        is_small = winograd.count_tiles(input) < _MIN_TILES_PER_THREAD * torch.get_num_threads()
        if is_small or not (residual is None or self._sums_last):
            return self._direct(input, residual)
        output = winograd.convolve(input, self._filters, self._bias, self._slope)
        return output if residual is None else output.add_(residual)


def suits_winograd(conv: Conv) -> bool:
    channels = (conv.in_channels, conv.out_channels)
    return (
        (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and conv.weight.dtype == torch.float32
        and not any(count % winograd.CHANNEL_MULTIPLE for count in channels)
        and conv.in_channels * conv.out_channels <= _MAX_FILTERS
        and has_winograd()
    )


@operator_check("Winograd's convolution")
def has_winograd() -> bool:
    plain, input = Conv(32, 64, 3, relu=True), torch.randn(2, 32, 9, 14)
    filters = winograd.transform_filters(plain.weight)
    actual = winograd.convolve(input, filters, cast(Tensor, plain.bias), slope=0)
    require_close(actual, plain(input), tolerance=1e-4)
    return True
