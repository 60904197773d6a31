"""What follows a convolution on CUDA, in one pass."""

import torch
from torch import Tensor
from torch.nn import functional

from roiserve_ops import _native
from roiserve_ops._checks import dense, require_one_device, require_shape
from roiserve_ops._registration import define

CHANNEL_MULTIPLE = 8
"""This many half-precision values fill one 16-byte load."""


def finish_convolution_(maps: Tensor, bias: Tensor, skip: Tensor | None, slope: float) -> Tensor:
    """Computes `leaky_relu(maps + bias, slope) + skip` in place, and returns `maps`.

    Args:
        maps: Channels-last [N, C, H, W], where C is a multiple of `CHANNEL_MULTIPLE`.
        bias: [C].
        skip: Shaped like `maps`, or None.
        slope: 0 gives a ReLU, and 1 gives no activation.
    """
    _finish_convolution(maps, bias, skip, slope)
    return maps


def _check(maps: Tensor, bias: Tensor, skip: Tensor | None, slope: float) -> None:
    require_shape("maps", maps, "N", "C", "H", "W")
    require_shape("bias", bias, maps.shape[1])
    if skip is not None:
        require_shape("skip", skip, *maps.shape)
    require_one_device(maps=maps, bias=bias, skip=skip)
    if maps.shape[1] % CHANNEL_MULTIPLE:
        raise ValueError(f"maps has {maps.shape[1]} channels, not a multiple of {CHANNEL_MULTIPLE}")
    if not maps.is_contiguous(memory_format=torch.channels_last):
        raise ValueError("maps must be channels-last")


def _kernel(maps: Tensor, bias: Tensor, skip: Tensor | None, slope: float) -> None:
    _check(maps, bias, skip, slope)
    if _native.uses_cuda_kernels(maps):
        skip = None if skip is None else dense(skip, maps.dtype, channels_last=True)
        _native.run("finish_convolution", maps, dense(bias, maps.dtype), skip, slope)
    else:  # oneDNN does this inside its convolutions, so a CPU needs only a reference
        activated = functional.leaky_relu(maps.float() + bias[:, None, None], slope)
        maps.copy_(activated if skip is None else activated + skip)


_finish_convolution = define(
    "_finish_convolution_(Tensor(a!) maps, Tensor bias, Tensor? skip, float slope) -> ()",
    _kernel,
    _check,
    exports=False,
)
