"""Runs a varying number of regions in chunks of a few sizes."""

import torch
from torch import Tensor, nn

_MAX_CHUNK = 16
WARMUP_ROI_COUNT = 2 * _MAX_CHUNK - 1
"""One call with this many rows runs a chunk of each size, and so warms them all up."""


def chunk_sizes(rows: int, smallest: int, largest: int) -> list[int]:
    """Powers of two, largest first, whose sum is `rows` rounded up to a multiple of `smallest`."""
    whole, rest = divmod(rows + -rows % smallest, largest)
    powers_of_two = (1 << bit for bit in reversed(range(rest.bit_length())))
    return [largest] * whole + [size for size in powers_of_two if rest & size]


class ChunkedRoiNetwork(nn.Module):
    """A `PerRoiNetwork` on a CPU, where oneDNN compiles a kernel for each new number of rows.

    A chunk's maps also stay in the cache from one layer to the next.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        sizes = chunk_sizes(len(inputs[0]), 1, _MAX_CHUNK)
        chunks = zip(*(torch.split(input, sizes) for input in inputs), strict=True)
        return torch.cat([self.network(*chunk) for chunk in chunks])
