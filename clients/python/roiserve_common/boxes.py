"""Overlap of boxes (x1, y1, x2, y2 on the last axis), in NumPy. The other axes broadcast."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_TINY = 1e-6


def area(boxes: Array) -> Array:
    """Never zero, so that it can be divided by."""
    widths, heights = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return np.asarray(np.maximum(widths * heights, _TINY))


def intersection_area(a: Array, b: Array) -> Array:
    widths = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    heights = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.asarray(np.maximum(widths, 0) * np.maximum(heights, 0))


def iou(a: Array, b: Array) -> Array:
    shared = intersection_area(a, b)
    return np.asarray(shared / (area(a) + area(b) - shared))


def clip_boxes(boxes: Array, regions: Array) -> Array:
    """The boxes' parts inside their regions."""
    return boxes.clip(regions[..., [0, 1, 0, 1]], regions[..., [2, 3, 2, 3]])


def sides_outside(boxes: Array, regions: Array) -> Array:
    """bool [..., 4]: which of a box's sides lie beyond its region."""
    starts, ends = boxes[..., :2] < regions[..., :2], boxes[..., 2:] > regions[..., 2:]
    return np.concatenate([starts, ends], axis=-1)


def sides_inside(boxes: Array, regions: Array) -> Array:
    """bool [..., 4]: which of a box's sides lie in its region from end to end, if they overlap."""
    is_outside = sides_outside(boxes, regions)
    return ~(is_outside | is_outside[..., [1, 0, 1, 0]] | is_outside[..., [3, 2, 3, 2]])


def enclosing_box(boxes: Array) -> Array:
    """The box [4] around all of boxes [N, 4]."""
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def ragged_range(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Many ranges laid end to end: which range each number is from, and the numbers."""
    counts = (stops - starts).clip(min=0)
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (starts + counts - counts.cumsum())[which]
