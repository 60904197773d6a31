"""Overlap of boxes (x1, y1, x2, y2 on the last axis), in NumPy. The other axes broadcast."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[Any]
_TINY = 1e-6


def area(boxes: _Array) -> _Array:
    """Never zero, so that it can be divided by."""
    widths, heights = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return np.asarray(np.maximum(widths * heights, _TINY))


def shared_area(a: _Array, b: _Array) -> _Array:
    widths = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    heights = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.asarray(np.maximum(widths, 0) * np.maximum(heights, 0))


def iou(a: _Array, b: _Array) -> _Array:
    shared = shared_area(a, b)
    return np.asarray(shared / (area(a) + area(b) - shared))


def clipped(boxes: _Array, region: _Array) -> _Array:
    """The boxes' parts inside one region [4]."""
    return boxes.clip(region[[0, 1, 0, 1]], region[[2, 3, 2, 3]])


def sides_outside(boxes: _Array, regions: _Array) -> _Array:
    """bool [..., 4]: which of a box's sides lie beyond its region."""
    starts, ends = boxes[..., :2] < regions[..., :2], boxes[..., 2:] > regions[..., 2:]
    return np.concatenate([starts, ends], axis=-1)


def extent(boxes: _Array) -> _Array:
    """The box [4] around all of boxes [N, 4]."""
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
