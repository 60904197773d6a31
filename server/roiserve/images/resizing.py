"""Other libraries' bilinear resizing, of pixels [height, width, 3], for imported models."""

import numpy as np
from numpy.typing import NDArray

from roiserve.images.sizing import Size

_ONE = 2048


def resize_as_torch(pixels: NDArray[np.uint8], size: Size) -> NDArray[np.float32]:
    """Only the pixels that it reads become floats, where `interpolate` would need them all."""
    (left, right), across = _float_taps(pixels.shape[1], size.width)
    (upper, lower), down = _float_taps(pixels.shape[0], size.height)

    def blended(rows: NDArray[np.intp]) -> NDArray[np.float32]:
        chosen = pixels[rows]
        return np.asarray(chosen.take(left, 1) * (1 - across) + chosen.take(right, 1) * across)

    return blended(upper) * (1 - down[:, None]) + blended(lower) * down[:, None]


def _float_taps(before: int, after: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Each new pixel's two neighbours [2, after], and the second one's weight [after, 1]."""
    step = np.float32(before) / np.float32(after)
    points = ((np.arange(after) + 0.5) * step - 0.5).astype(np.float32).clip(min=0)
    first = np.floor(points)
    neighbours = np.stack([first, first + 1]).clip(max=before - 1)
    return neighbours.astype(np.intp), (points - first)[:, None]


def resize_as_opencv(pixels: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
    """To the bit, since its fixed-point arithmetic is a grey level off in many pixels.

    That is too little to depend on OpenCV for, and too much to ignore.
    """
    (left, right), (left_weight, right_weight) = _taps(pixels.shape[1], size.width)
    (upper, lower), (upper_weight, lower_weight) = _taps(pixels.shape[0], size.height)

    def weighted(rows: NDArray[np.intp], weights: NDArray[np.int32]) -> NDArray[np.int32]:
        chosen = pixels[rows]
        across = chosen.take(left, 1) * left_weight + chosen.take(right, 1) * right_weight
        product: NDArray[np.int32] = (across >> 4) * weights[:, None] >> 16
        return product

    summed = weighted(upper, upper_weight) + weighted(lower, lower_weight)
    return (summed + 2 >> 2).astype(np.uint8)


def _taps(before: int, after: int) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """Each new pixel's two neighbours [2, after], and their weights [2, after, 1]."""
    points = ((np.arange(after) + 0.5) * (1 / (after / before)) - 0.5).astype(np.float32)
    first = np.floor(points)
    weights = np.rint(np.stack([1 - (points - first), points - first]) * _ONE)
    neighbours = np.stack([first, first + 1]).clip(0, before - 1)
    return neighbours.astype(np.intp), weights.astype(np.int32)[..., None]
