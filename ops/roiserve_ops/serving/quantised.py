"""Quantising maps, and pooling from them, on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import dense, require_between, require_shape
from roiserve_ops._linear_pooling import _pyramid_roi_align

QuantParams = tuple[float, int]
"""A scale and a zero point: the byte q stands for (q - zero point) * scale."""


def quantise(maps: Tensor, quantiser: QuantParams) -> Tensor:
    """Turns maps [N, C, H, W] into channels-last uint8, in one pass."""
    require_shape("maps", maps, "N", "C", "H", "W")
    if not maps.is_cpu:
        raise ValueError("maps are quantised only on a CPU")
    maps = dense(maps.detach(), torch.float32, channels_last=True)
    quantised = torch.empty_like(maps, dtype=torch.uint8, memory_format=torch.channels_last)
    _native.kernels.quantise(maps, *quantiser, quantised)
    return quantised


def pyramid_roi_align(
    levels: Sequence[Tensor],
    boxes: Tensor,
    bins: int,
    spatial_scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
    canonical_scale: float,
    canonical_level: int,
    *,
    input_qparams: QuantParams,
    output_qparams: QuantParams,
) -> Tensor:
    """As the public operator, from uint8 levels to channels-last uint8 [K, C, bins, bins]."""
    variant = _pyramid_roi_align(
        (bins, bins), spatial_scales, sampling_ratio, aligned, canonical_scale, canonical_level
    )
    require_shape("boxes", boxes, "K", 5)
    require_between(1, _native.kernels.MAX_GRID, bins=bins)
    if len(levels) != len(spatial_scales):
        raise ValueError(f"there are {len(levels)} levels, but {len(spatial_scales)} scales")
    for maps in levels:
        require_shape("levels", maps, *levels[0].shape[:2], "H", "W")
        if maps.dtype != torch.uint8 or not (maps.is_cpu and boxes.is_cpu and maps.numel()):
            raise ValueError("each level must hold uint8 values, on a CPU")
    channels = levels[0].shape[1]
    pooled = torch.empty(len(boxes), bins, bins, channels, dtype=torch.uint8).permute(0, 3, 1, 2)
    _native.kernels.pool_bytes(
        pooled,
        [dense(maps, torch.uint8, channels_last=True) for maps in levels],
        dense(boxes, torch.float32),
        variant,
        input_qparams[1],
        output_qparams[1],
        input_qparams[0] / output_qparams[0],
    )
    return pooled
