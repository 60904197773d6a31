"""Which pixels each library blends when it resizes one axis of an image, and with what weights."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roiserve.images.size_policy import Resizing

_PILLOW_ONE = 1 << 22
_OPENCV_ONE = 1 << 11
_MAX_CACHED_SIDE = 8192  # a table can be as long as its source, which may be very long and thin


class Taps(NamedTuple):
    start_indices: NDArray[np.int32]
    """[new size]: the first source pixel that each new one blends."""
    weights: NDArray[Any]
    """[new size, taps]: float32, or int32 where the library works in fixed point."""

    def sources(self, source_size: int) -> NDArray[np.intp]:
        """The source pixel of each weight. Past the image, its edge repeats."""
        unclipped = self.start_indices[:, None] + np.arange(self.weights.shape[1])
        return unclipped.clip(0, source_size - 1)


def resize_taps(resizing: Resizing, source_size: int, new_size: int) -> Taps:
    """The taps of a way of resizing. They are shared, so the caller must not change them."""
    make = _cached_taps if source_size <= _MAX_CACHED_SIDE else _make_taps
    return make(resizing, source_size, new_size)


def _make_taps(resizing: Resizing, source_size: int, new_size: int) -> Taps:
    match resizing:
        case "roiserve":  # PyTorch's bilinear, with antialiasing
            start_indices, weights = _triangle_filter(source_size, new_size)
            weights = weights.astype(np.float32)
        case "detectron2":  # Pillow's bilinear
            start_indices, weights = _triangle_filter(source_size, new_size)
            weights = (weights * _PILLOW_ONE + 0.5).astype(np.int32)
        case "torchvision":  # PyTorch's bilinear, whose step is a float32
            step = np.float32(source_size) / np.float32(new_size)
            start_indices, weights = _two_nearest(_centres(new_size, float(step)).clip(min=0))
        case "mmdetection":  # OpenCV's bilinear, which inverts its scale
            start_indices, weights = _two_nearest(_centres(new_size, 1 / (new_size / source_size)))
            weights = np.rint(weights * _OPENCV_ONE).astype(np.int32)
    return Taps(start_indices.astype(np.int32), weights)


_cached_taps = lru_cache(maxsize=512)(_make_taps)


def _centres(new_size: int, step: float) -> NDArray[np.float32]:
    """Where each new pixel's centre lies, if the source's centres are the whole numbers."""
    return ((np.arange(new_size) + 0.5) * step - 0.5).astype(np.float32)


def _two_nearest(centres: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
    start_indices = np.floor(centres)
    fractions = centres - start_indices
    return start_indices, np.stack([1 - fractions, fractions], axis=1)


def _triangle_filter(source_size: int, new_size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bilinear weights whose support widens as the image shrinks, so that every pixel counts."""
    step = source_size / new_size
    support = max(step, 1.0)
    centres = (np.arange(new_size) + 0.5) * step
    start_indices = (centres - support + 0.5).astype(int).clip(min=0)
    ends = (centres + support + 0.5).astype(int).clip(max=source_size)
    sources = start_indices[:, None] + np.arange((ends - start_indices).max())
    distances = np.abs((sources - centres[:, None] + 0.5) * (1 / support))
    weights = (1 - distances).clip(min=0) * (sources < ends[:, None])
    return start_indices, weights / weights.sum(axis=1, keepdims=True)
