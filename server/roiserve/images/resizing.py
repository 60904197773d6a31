"""Resizing on the decoder's thread, for an image that is too large to wait in a queue.

Each function follows one library's bilinear resizing of pixels [height, width, 3]. Images of
ordinary size are resized by the engine, with the same taps.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roiserve.core.images import Size
from roiserve.images.sizing import Resizing
from roiserve.images.taps import taps_for


def resize_as_pillow(image: Image.Image, size: Size) -> NDArray[np.uint8]:
    """Across and then down, which is the order that Pillow always took before version 13."""
    image = image.resize((size.width, image.height), Image.Resampling.BILINEAR)
    return np.asarray(image.resize((size.width, size.height), Image.Resampling.BILINEAR))


def resize_as_torch(image: Image.Image, size: Size) -> NDArray[np.float32]:
    """Only the pixels that it reads become floats, where `interpolate` would need them all."""
    (upper, upper_weight), (lower, lower_weight) = _resized_across(image, size, "torchvision")
    upper *= upper_weight
    lower *= lower_weight
    upper += lower
    return upper.reshape(*size, 3)


def resize_as_opencv(image: Image.Image, size: Size) -> NDArray[np.uint8]:
    """To the bit, since OpenCV's fixed-point arithmetic is a grey level off in many pixels.

    That is too little to depend on OpenCV for, and too much to ignore.
    """
    upper, lower = (
        (rows >> 4) * weights >> 16 for rows, weights in _resized_across(image, size, "mmdetection")
    )
    resized: NDArray[np.uint8] = ((upper + lower + 2) >> 2).astype(np.uint8)
    return resized.reshape(*size, 3)


def _resized_across(
    image: Image.Image, size: Size, resizing: Resizing
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """The source rows above and below each new row, resized across, and their weights.

    Rows are [height, 3 * width], since NumPy is slow along an axis of three.
    """
    source_width, source_height = image.size
    down = taps_for(resizing, source_height, size.height)
    across = taps_for(resizing, source_width, size.width)
    left, right = across.sources(source_width).T
    left_weight, right_weight = across.weights.repeat(3, axis=0).T.copy()
    neighbours = []
    for rows, row_weights in zip(down.sources(source_height).T, down.weights.T, strict=True):
        needed, places = np.unique(rows, return_inverse=True)
        pixels = _rows_of(image, needed.tolist())
        blended = _pick(pixels, left)[places] * left_weight
        blended += _pick(pixels, right)[places] * right_weight
        neighbours.append((blended, row_weights[:, None]))
    return neighbours


def _rows_of(image: Image.Image, rows: list[int]) -> NDArray[np.uint8]:
    """[rows, 3 * width]. An array of the whole image would take twice its memory to make."""
    pixels = np.empty((len(rows), 3 * image.width), np.uint8)
    for place, row in enumerate(rows):
        line = image.crop((0, row, image.width, row + 1))
        pixels[place] = np.frombuffer(line.tobytes(), np.uint8)
    return pixels


def _pick(pixels: NDArray[np.uint8], columns: NDArray[np.intp]) -> NDArray[np.uint8]:
    return pixels.take((3 * columns[:, None] + range(3)).ravel(), 1)
