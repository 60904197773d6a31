"""Resizing on the decoder's thread, for an image that is too large to wait in a queue.

Each function follows one library's bilinear resizing of pixels [height, width, 3]. Images of
ordinary size are resized by the engine, with the same taps.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roiserve.core.images import Size
from roiserve.images.interpolation import resize_taps
from roiserve.images.size_policy import Resizing


def resize_as_pillow(image: Image.Image, size: Size) -> NDArray[np.uint8]:
    """Across and then down, which is the order that Pillow always took before version 13."""
    image = image.resize((size.width, image.height), Image.Resampling.BILINEAR)
    return np.asarray(image.resize((size.width, size.height), Image.Resampling.BILINEAR))


def resize_as_torch(image: Image.Image, size: Size) -> NDArray[np.float32]:
    """Only the pixels that it reads become floats, where `interpolate` would need them all."""
    (upper, upper_weight), (lower, lower_weight) = _resize_rows(image, size, "torchvision")
    upper *= upper_weight
    lower *= lower_weight
    upper += lower
    return upper.reshape(*size, 3)


def resize_as_opencv(image: Image.Image, size: Size) -> NDArray[np.uint8]:
    """To the bit, since OpenCV's fixed-point arithmetic is a grey level off in many pixels.

    That is too little to depend on OpenCV for, and too much to ignore.
    """
    upper, lower = (
        (rows >> 4) * weights >> 16 for rows, weights in _resize_rows(image, size, "mmdetection")
    )
    resized: NDArray[np.uint8] = ((upper + lower + 2) >> 2).astype(np.uint8)
    return resized.reshape(*size, 3)


def _resize_rows(
    image: Image.Image, size: Size, resizing: Resizing
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """The source rows above and below each new row, resized across, and their weights.

    Rows are [height, 3 * width], since NumPy is slow along an axis of three.
    """
    source_width, source_height = image.size
    down = resize_taps(resizing, source_height, size.height)
    across = resize_taps(resizing, source_width, size.width)
    left, right = across.sources(source_width).T
    left_weight, right_weight = across.weights.repeat(3, axis=0).T.copy()
    neighbours = []
    for rows, row_weights in zip(down.sources(source_height).T, down.weights.T, strict=True):
        on_left, on_right = np.split(_gather(image, rows, np.concatenate([left, right])), 2, axis=1)
        blended = on_left * left_weight
        blended += on_right * right_weight
        neighbours.append((blended, row_weights[:, None]))
    return neighbours


def _gather(
    image: Image.Image, rows: NDArray[np.intp], columns: NDArray[np.intp]
) -> NDArray[np.uint8]:
    """[rows, 3 * columns], read row by row. An array of the whole image would double its memory."""
    values = (3 * columns[:, None] + range(3)).ravel()

    def read(row: int) -> NDArray[np.uint8]:
        line = image.crop((0, row, image.width, row + 1))
        return np.frombuffer(line.tobytes(), np.uint8).take(values)

    needed, inverse = np.unique(rows, return_inverse=True)
    return np.stack([read(row) for row in needed.tolist()])[inverse]
