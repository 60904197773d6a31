"""The pooling after a ResNet's stem, on a CPU."""

import torch
from torch import Tensor, nn


class SeparableStemPool(nn.Module):
    """`StemPool`, one axis at a time. PyTorch's is slower, since it finds each maximum's place."""

    def forward(self, maps: Tensor) -> Tensor:
        across = _pool_rows(_pool_rows(maps).transpose(2, 3)).transpose(2, 3)
        return across.contiguous(memory_format=torch.channels_last)


def _pool_rows(maps: Tensor) -> Tensor:
    even, odd = maps[:, :, 0::2], maps[:, :, 1::2]
    if even.shape == odd.shape:
        pooled = torch.maximum(even, odd)
    else:  # the last row has none below it
        pooled = torch.cat([torch.maximum(even[:, :, :-1], odd), even[:, :, -1:]], dim=2)
    later = pooled[:, :, 1:]
    torch.maximum(later, odd[:, :, : later.shape[2]], out=later)
    return pooled
