"""NNPACK's convolution by Fourier transforms, which oneDNN lacks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.optimize.operator_check import operator_check, require_close

MAX_KERNEL_SIDE = 16
_MAX_CELLS = 300_000


class NnpackFilters(nn.Module):
    """A part model's `Filters`, given their bank."""

    def __init__(self, bank: Tensor) -> None:
        super().__init__()
        self._bank = bank

    def forward(self, mosaic: Tensor) -> Tensor:
        """Takes a large mosaic in bands, since NNPACK transforms all of its input at once."""
        filters, _, height, width = self._bank.shape
        rows, columns = mosaic.shape[1] - height + 1, mosaic.shape[2] - width + 1
        if rows * columns <= _MAX_CELLS:
            return self._convolve(mosaic)
        band = math.ceil(rows / math.ceil(rows * columns / _MAX_CELLS))
        responses = mosaic.new_empty(filters, rows, columns)
        for top in range(0, rows, band):
            responses[:, top : top + band] = self._convolve(
                mosaic[:, top : top + band + height - 1]
            )
        return responses

    def _convolve(self, mosaic: Tensor) -> Tensor:
        batch = mosaic[None].contiguous()
        return torch._nnpack_spatial_convolution(batch, self._bank, None, [0, 0])[0]


@operator_check("NNPACK")
def has_nnpack() -> bool:
    if not torch._nnpack_available():
        return False
    mosaic, bank = torch.randn(8, 20, 20), torch.randn(4, 8, 6, 6)
    expected = functional.conv2d(mosaic, bank)
    require_close(NnpackFilters(bank)(mosaic), expected, tolerance=1e-2)
    return True
