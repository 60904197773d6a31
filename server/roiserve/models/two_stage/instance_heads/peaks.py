"""Finds the highest pixel that a heatmap would have, if it were resized bicubically to its box.

Both layers take heatmaps [M, J, S, S], and whole widths and heights [M, 2]. They return each peak's
column and row as float32 [M, J, 2], and its value [M, J].
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_SAMPLES_PER_CELL, _CANDIDATES = 2, 8
# Each round makes the step a quarter, and covers one and a half of the last steps on each side.
_ROUNDS, _ZOOM, _SEARCH_RADIUS = 3, 4, 6
_MARGIN = 2  # the cubic kernel's reach, in cells
_CUBIC_SLOPE = -0.75  # PyTorch's


class ExactPeaks(nn.Module):
    """Computes every pixel, as the frameworks do. Its shapes depend on the boxes."""

    def forward(self, heatmaps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        side, pixels, values = heatmaps.shape[-1], [], []
        for padded, (width, height) in zip(_padded(heatmaps), sizes.long().tolist(), strict=True):
            across, down = (
                _bicubic_weights(torch.arange(size), size, side) for size in (width, height)
            )
            resized = down @ padded @ across.T
            rows = resized.amax(2).argmax(1)  # much faster than one argmax over both axes
            best, columns = resized[torch.arange(len(rows)), rows].max(1)
            pixels.append(torch.stack([columns, rows], dim=1))
            values.append(best)
        return torch.stack(pixels).float(), torch.stack(values)


class PeakSearch(nn.Module):
    """Computes a coarse grid of pixels, and then ever finer windows around its best few peaks.

    Every shape is fixed, as a graph needs. A box's sides may be up to 128 S.
    """

    def forward(self, heatmaps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        side, device = _SAMPLES_PER_CELL * heatmaps.shape[-1], heatmaps.device
        padded = _padded(heatmaps)
        sizes = sizes[:, None, None, :, None]  # [M, keypoints, candidates, x and y, samples]

        step = (sizes / side).clamp(min=1)
        pixels = ((torch.arange(side, device=device) + 0.5) * step).floor()
        coarse = _sample(padded, pixels, sizes)[:, :, 0]
        is_peak = coarse == functional.max_pool2d(coarse, 3, stride=1, padding=1)
        best = coarse.masked_fill(~is_peak, -math.inf).flatten(2).topk(_CANDIDATES).indices
        peaks = ((_column_and_row(best, side) + 0.5) * step).floor()

        offsets = torch.arange(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1, device=device)
        for _ in range(_ROUNDS):
            step = (step / _ZOOM).clamp(min=1)
            values, best = (
                _sample(padded, peaks + (offsets * step).round(), sizes).flatten(3).max(-1)
            )
            peaks = peaks + ((_column_and_row(best, len(offsets)) - _SEARCH_RADIUS) * step).round()

        values, best = values.max(-1)
        return peaks[..., 0].gather(2, best[:, :, None, None].expand(-1, -1, 1, 2))[:, :, 0], values


def _padded(heatmaps: Tensor) -> Tensor:
    return functional.pad(heatmaps, [_MARGIN] * 4, mode="replicate")


def _column_and_row(indices: Tensor, side: int) -> Tensor:
    """Turns flat indices [...] into a square into [..., 2, 1]."""
    return torch.stack([indices % side, indices // side], dim=-1)[..., None]


def _sample(padded: Tensor, pixels: Tensor, sizes: Tensor) -> Tensor:
    """The resized heatmaps' values [M, J, windows, rows, columns].

    `pixels` has the columns and rows to sample, as [M, J or 1, windows, 2, samples]. A pixel that
    lies outside the box gets minus infinity.
    """
    side = padded.shape[-1] - 2 * _MARGIN
    across, down = _bicubic_weights(pixels, sizes, side).unbind(-3)
    # All of a heatmap's windows go in one product. Broadcasting would copy the heatmap for each.
    resized_down = torch.unflatten(down.flatten(2, 3) @ padded, 2, down.shape[2:4])
    values = resized_down @ across.transpose(-1, -2)
    is_bad_column, is_bad_row = ((pixels < 0) | (pixels >= sizes)).unbind(-2)
    return values.masked_fill(is_bad_row[..., None] | is_bad_column[..., None, :], -math.inf)


def _bicubic_weights(pixels: Tensor, size: Tensor | int, side: int) -> Tensor:
    """Along one axis, each padded cell's share in some of `size` pixels: [..., pixels, cells]."""
    in_cells = (pixels + 0.5) * (side / size) - 0.5
    cells = torch.arange(-_MARGIN, side + _MARGIN, device=pixels.device)
    return _cubic((in_cells[..., None] - cells).abs())


def _cubic(distance: Tensor) -> Tensor:
    """The cubic convolution kernel (Keys, 1981, equation 4)."""
    near = ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance.square() + 1
    far = _CUBIC_SLOPE * (distance - 1) * (2 - distance).clamp(min=0).square()
    return torch.where(distance <= 1, near, far)
