"""Turns a mask head's small maps of probabilities into COCO's run lengths.

The frameworks resize each map to its box, and paste it into an array of the image's size. Here no
such array is made. Down one column of pixels, a bilinear resize is linear between the map's rows,
so the places where it crosses the threshold follow from the map alone.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roiserve.core.images import Size

MAX_IMAGE_WIDTH = 65_535
"""A mask's work and length grow with its columns."""
_BITS_PER_CHARACTER, _MAX_CHARACTERS = 5, 7


class MaskPasteConfig(NamedTuple):
    """How a map of probabilities becomes a mask."""

    threshold: float
    """A pixel belongs to the object if its probability is at least this. It is above zero."""
    whole_pixels: bool
    """Whether the map is fitted to whole pixels, as in torchvision, and not to the exact box."""


def encode_masks(
    probabilities: NDArray[np.float32],
    boxes: NDArray[np.float32],
    size: Size,
    rule: MaskPasteConfig,
) -> list[str]:
    """The `counts` of COCO's compressed RLE, for maps [N, side, side] that cover boxes [N, 4]."""
    if rule.whole_pixels:
        boxes = _snap_to_pixels(boxes, probabilities.shape[-1])
    return [
        compress_runs(_run_lengths(mask, box, size, rule.threshold))
        for mask, box in zip(probabilities, boxes.tolist(), strict=True)
    ]


def _snap_to_pixels(boxes: NDArray[np.float32], side: int) -> NDArray[np.float32]:
    """The boxes that the maps cover in torchvision.

    It grows a box by one cell on each side, truncates the corners, and includes the last pixel.
    """
    centres = (boxes[:, 2:] + boxes[:, :2]) / 2
    reach = (boxes[:, 2:] - boxes[:, :2]) / 2 * np.float32((side + 2) / side)
    starts, ends = np.trunc(centres - reach), np.trunc(centres + reach) + 1
    cell = (ends - starts) / (side + 2)
    return np.concatenate([starts + cell, ends - cell], axis=1, dtype=np.float32)


def _run_lengths(
    probabilities: NDArray[np.float32], box: list[float], size: Size, threshold: float
) -> NDArray[np.int64]:
    """The lengths of the runs of background and of object in turn, column by column."""
    x1, y1, x2, y2 = box
    if not (x2 > x1 and y2 > y1):
        return np.array([size.area])
    side = len(probabilities)
    cell_width, cell_height = (x2 - x1) / side, (y2 - y1) / side
    padded = np.pad(probabilities.T, 1)  # [columns, rows], fading to zero outside the box

    # Resize across only. `profiles` is [the image's columns near the box, the padded map's rows].
    first = max(0, math.floor(x1 - cell_width))
    columns = np.arange(first, min(size.width, math.ceil(x2 + cell_width)))
    in_cells = np.clip((columns + 0.5 - x1) / cell_width + 0.5, 0, side + 1)
    left = np.minimum(in_cells.astype(np.intp), side)
    share = (in_cells - left).astype(np.float32)[:, None]
    profiles = padded[left] * (1 - share) + padded[left + 1] * share

    # Find where each profile crosses the threshold, and the first pixel past that place.
    is_inside = profiles >= threshold
    column, row = np.nonzero(is_inside[:, 1:] != is_inside[:, :-1])
    above, below = profiles[column, row], profiles[column, row + 1]
    y = y1 + (row - 0.5 + (threshold - above) / (below - above)) * cell_height
    pixel = np.where(below > above, np.ceil(y - 0.5), np.floor(y + 0.5)).clip(0, size.height)
    changes = (first + column) * size.height + pixel.astype(np.int64)

    # Two changes at one pixel cancel, as when an object runs on into the next column.
    edges, repeats = np.unique(changes, return_counts=True)
    edges = edges[(repeats % 2 == 1) & (edges < size.area)]
    runs: NDArray[np.int64] = np.diff(edges, prepend=0, append=size.area)
    return runs


def compress_runs(runs: NDArray[np.int64]) -> str:
    """COCO's text form of run lengths.

    From the fourth on, a length is stored as its difference from the last but one. Each number is
    signed, and takes five bits per character, lowest first. A sixth bit says that more follow.
    """
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    shifted = numbers[:, None] >> _BITS_PER_CHARACTER * np.arange(_MAX_CHARACTERS)
    has_more = (shifted < -16) | (shifted > 15)
    is_written = np.ones_like(has_more)
    is_written[:, 1:] = has_more[:, :-1]
    characters = (shifted[is_written] & 31) + 32 * has_more[is_written] + ord("0")
    return str(characters.astype(np.uint8).tobytes(), "ascii")
