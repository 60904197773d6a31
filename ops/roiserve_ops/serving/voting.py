"""R-FCN's pooling and vote, in one CUDA kernel."""

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import dense, require_between, require_one_device, require_shape
from roiserve_ops._pooling import deform_ps_roi_pool, ps_roi_align
from roiserve_ops._pooling_kernel import Variant
from roiserve_ops._registration import define

CHANNEL_MULTIPLE = 8
"""This many half-precision values fill one 16-byte load."""
_TRANS_STD = 0.1


def pool_and_vote(
    maps: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    *,
    channels: int,
    bins: int,
    scale: float,
    samples: int,
) -> Tensor:
    """The mean over the bins of `ps_roi_align`, or of `deform_ps_roi_pool` if there is an offset.

    Args:
        maps: Score maps [N, bins * bins * padded channels, H, W], ordered by bin. Each bin's
            channels are padded to a multiple of `CHANNEL_MULTIPLE`.
        rois: [K, 5].
        offset: [K, 2, bins, bins], or None.
        channels: How many of each bin's channels are real.

    Returns:
        float32 [K, channels].
    """
    votes: Tensor = _pool_and_vote(maps, rois, offset, channels, bins, scale, samples)
    return votes


def _fake(
    maps: Tensor, rois: Tensor, offset: Tensor | None, channels: int, bins: int, *_: float
) -> Tensor:
    require_shape("maps", maps, "N", "C", "H", "W")
    require_shape("rois", rois, "K", 5)
    if offset is not None:
        require_shape("offset", offset, rois.shape[0], 2, bins, bins)
    require_one_device(maps=maps, rois=rois, offset=offset)
    if maps.shape[1] % (CHANNEL_MULTIPLE * bins**2):
        raise ValueError(f"maps has {maps.shape[1]} channels, not a multiple of 8 for each bin")
    require_between(1, maps.shape[1] // bins**2, channels=channels)
    return maps.new_empty(rois.shape[0], channels, dtype=torch.float32)


def _kernel(
    maps: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    channels: int,
    bins: int,
    scale: float,
    samples: int,
) -> Tensor:
    votes = _fake(maps, rois, offset, channels, bins)
    if not _native.uses_cuda_kernels(maps):  # the server does not use this on a CPU
        by_channel = maps.unflatten(1, (bins**2, -1))[:, :, :channels].transpose(1, 2).flatten(1, 2)
        if offset is None:
            return ps_roi_align(by_channel.float(), rois, bins, scale, samples).mean((2, 3))
        settings = (bins, scale, bins, samples, _TRANS_STD)
        return deform_ps_roi_pool(by_channel.float(), rois, offset, *settings).mean((2, 3))

    kernels = _native.kernels
    if offset is None:
        rule = kernels.EvenSamples(samples, True)
    else:
        rule = kernels.ShiftedSamples(samples, _TRANS_STD, kernels.Axis.NEITHER)
        offset = dense(offset, torch.float32)
    maps, rois = dense(maps, maps.dtype, channels_last=True), dense(rois, torch.float32)
    variant = Variant(rule, (bins, bins), [scale], groups=(bins, bins))
    _native.run("pool_and_vote", votes, maps, rois, offset, variant)
    return votes


_pool_and_vote = define(
    "_pool_and_vote(Tensor maps, Tensor rois, Tensor? offset, int channels, int bins, float scale,"
    " int samples) -> Tensor",
    _kernel,
    _fake,
    exports=False,
)
