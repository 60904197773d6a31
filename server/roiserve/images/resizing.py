"""Other libraries' bilinear resizing, of pixels [height, width, 3], for imported models."""

import numpy as np
from numpy.typing import NDArray

from roiserve.images.sizing import Size

_ONE = 2048


def resize_as_torch(pixels: NDArray[np.uint8], size: Size) -> NDArray[np.float32]:
    """Only the pixels that it reads become floats, where `interpolate` would need them all."""
    (left, right), across = _float_taps(pixels.shape[1], size.width)
    (upper, lower), down = _float_taps(pixels.shape[0], size.height)
    across = across.repeat(3)

    def blended(rows: NDArray[np.intp], weights: NDArray[np.float32]) -> NDArray[np.float32]:
        first, second = (_picked(pixels, rows, side).astype(np.float32) for side in (left, right))
        first *= 1 - across
        second *= across
        first += second
        first *= weights
        return first

    summed = blended(upper, 1 - down)
    summed += blended(lower, down)
    return summed.reshape(*size, 3)


def _picked(
    pixels: NDArray[np.uint8], rows: NDArray[np.intp], columns: NDArray[np.intp]
) -> NDArray[np.uint8]:
    """[rows, 3 * columns], since NumPy is slow along an axis of three."""
    flat, values = pixels.reshape(len(pixels), -1), (3 * columns[:, None] + range(3)).ravel()
    if len(rows) > len(flat):  # or a very wide image's rows would be copied many times over
        return flat.take(values, 1)[rows]
    return flat[rows].take(values, 1)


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
        across = _picked(pixels, rows, left) * left_weight.repeat(3)
        across += _picked(pixels, rows, right) * right_weight.repeat(3)
        product: NDArray[np.int32] = (across >> 4) * weights >> 16
        return product

    summed = weighted(upper, upper_weight) + weighted(lower, lower_weight)
    return (summed + 2 >> 2).astype(np.uint8).reshape(*size, 3)


def _taps(before: int, after: int) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """Each new pixel's two neighbours [2, after], and their weights [2, after, 1]."""
    points = ((np.arange(after) + 0.5) * (1 / (after / before)) - 0.5).astype(np.float32)
    first = np.floor(points)
    weights = np.rint(np.stack([1 - (points - first), points - first]) * _ONE)
    neighbours = np.stack([first, first + 1]).clip(0, before - 1)
    return neighbours.astype(np.intp), weights.astype(np.int32)[..., None]
