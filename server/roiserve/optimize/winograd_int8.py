"""Quantised 3x3 convolutions on our own Winograd kernel, which beats oneDNN's on large maps."""

from functools import cache, cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from roiserve.models.layers.conv import Conv
from roiserve.optimize.operator_check import operator_check, require_close
from roiserve.optimize.packed_weights import get_or_create_shared
from roiserve.system.resources import cpu_model
from roiserve_ops.serving import quantised, winograd, winograd_int8


class _Limits(NamedTuple):
    """Past these, oneDNN's direct kernel takes less time than reading our larger filters does."""

    min_tiles_per_thread: int
    max_filters: int


@cache
def _limits() -> _Limits:
    has_vnni = any("vnni" in line for line in cpu_model())  # which speeds up oneDNN's the most
    return _Limits(24, 256 * 256) if has_vnni else _Limits(8, 512 * 512)


class WinogradInt8:
    """The fast path of an `Int8Conv` with bytes for its output, and no residual."""

    def __init__(self, conv: Conv) -> None:
        self._weight, self._bias = conv.weight.data, cast(Tensor, conv.bias).data
        self._relu = conv.relu

    @classmethod
    def of(cls, conv: Conv) -> "WinogradInt8 | None":
        """None for a convolution, or a CPU, that it does not suit."""
        channels = (conv.in_channels, conv.out_channels)
        suits = (
            (conv.kernel_size, conv.stride, conv.padding, conv.groups)
            == ((3, 3), (1, 1), (1, 1), 1)
            and not any(count % winograd_int8.CHANNEL_MULTIPLE for count in channels)
            and conv.in_channels * conv.out_channels <= _limits().max_filters
        )
        return cls(conv) if suits and has_winograd_int8() else None

    def suits(self, input: Tensor) -> bool:
        """This looks at one image, since the two paths round differently, and batches vary."""
        min_tiles = _limits().min_tiles_per_thread * torch.get_num_threads()
        return winograd.count_tiles(input[:1]) >= min_tiles

    def __call__(
        self,
        input: Tensor,
        input_qparams: quantised.QuantParams,
        output_qparams: quantised.QuantParams,
    ) -> Tensor:
        return winograd_int8.convolve(
            input,
            self._filters,
            self._bias,
            self._relu,
            input_qparams=input_qparams,
            output_qparams=output_qparams,
        )

    @cached_property
    def _filters(self) -> winograd_int8.Filters:
        """Made at warm-up, and only if the maps are large enough to need them."""
        filters = get_or_create_shared(winograd_int8.transform_filters, self._weight)
        del self._weight
        return filters


@operator_check("Winograd's convolution in int8")
def has_winograd_int8() -> bool:
    if torch.cpu._is_amx_tile_supported():  # oneDNN then multiplies bytes several times faster
        return False
    plain, input = Conv(32, 64, 3), torch.randint(256, (2, 32, 9, 14), dtype=torch.uint8)
    actual = WinogradInt8(plain)(input, (0.01, 100), (0.02, 128))
    expected = (plain(0.01 * (input - 100.0)) / 0.02 + 128).clamp(0, 255)
    require_close(actual.float(), expected, tolerance=1.5)
    return True
