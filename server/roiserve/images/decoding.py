"""An image as it was sent, to the pixels that an engine takes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roiserve.images.opening import OpenedImage, Source
from roiserve.images.resizing import resize_as_opencv, resize_as_torch
from roiserve.images.sizing import Size, Sizing

_MOST_SURPLUS = 4  # at this many times the pixels, resized floats are no larger than the bytes


@dataclass(frozen=True)
class DecodedImage:
    pixels: NDArray[np.uint8] | NDArray[np.float32]
    """Upright RGB from 0 to 255, [height, width, 3]. It may be resized, partly or all the way."""
    original: Size
    """The upright image's size: the frame of the boxes that the caller gets."""
    resized: Size
    canvas: Size
    wanted: NDArray[np.bool_] | None = None
    """[classes]: which to look for. None means all."""


def most_decoded_bytes(sizing: Sizing) -> int:
    """Of any image, unless a trained model's `reduced_decoding` has been turned off."""
    return 3 * _MOST_SURPLUS * sizing.short_side * sizing.long_side


def decode(
    source: Source,
    sizing: Sizing,
    room_for: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> DecodedImage:
    """Reads one image, or raises `ImageError` with the cause.

    `room_for` is given the number of pixels to decode, and held for as long as they exist.
    """
    opened = OpenedImage(source, sizing if sizing.reduced_decoding else None)
    with room_for(opened.pixels_to_decode):
        return _shrunk(opened, sizing)


def _shrunk(opened: OpenedImage, sizing: Sizing) -> DecodedImage:
    image, original = opened.upright()
    resized = sizing.resized(original)
    surplus = (max(1, image.width // resized.width), max(1, image.height // resized.height))
    if sizing.reduced_decoding and surplus != (1, 1):
        image = image.reduce(surplus)
    if sizing.resizing == "detectron2":  # across and then down, as Pillow did before version 13
        for size in ((resized.width, image.height), (resized.width, resized.height)):
            image = image.resize(size, Image.Resampling.BILINEAR)
    pixels: NDArray[np.uint8] | NDArray[np.float32]
    if sizing.resizing == "mmdetection":
        pixels = resize_as_opencv(np.asarray(image), resized)
    elif sizing.resizing == "torchvision" and _is_far_larger(image, resized):
        pixels = resize_as_torch(np.asarray(image), resized)
    else:  # what resizing is left, the engine does on its device
        pixels = np.array(image)
    return DecodedImage(pixels, original, resized, sizing.canvas(resized))


def _is_far_larger(image: Image.Image, resized: Size) -> bool:
    return image.width * image.height > _MOST_SURPLUS * resized.area
