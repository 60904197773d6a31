"""Decodes an image as it was sent into the pixels that an engine takes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.core.images import (
    DEFAULT_DECODE_OPTIONS,
    Crop,
    DecodedImage,
    DecodeOptions,
    ImageSource,
    Size,
)
from roiserve.images.jpeg import JPEG_END
from roiserve.images.loader import OpenedImage
from roiserve.images.resize import resize_as_opencv, resize_as_pillow, resize_as_torch
from roiserve.images.size_policy import SizePolicy

_MIN_FORCED_FACTOR = 3


def max_decoded_bytes(sizing: SizePolicy) -> int:
    """The most memory that a decoded image can take, unless `reduced_decoding` was turned off."""
    return 3 * sizing.max_area_ratio * sizing.short_side * sizing.long_side


def decode(
    source: ImageSource,
    sizing: SizePolicy,
    options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
    room_for: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> DecodedImage:
    """Reads one image, or raises `ImageError` with the cause.

    `room_for` is given the number of pixels to decode, and held for as long as they exist.
    """
    opened = OpenedImage(source, sizing if sizing.reduced_decoding else None, options)
    if sizing.keeps_jpegs and (encoded := _left_encoded(source, opened, sizing)):
        return encoded
    with room_for(opened.pixels_to_decode):
        return _shrunk(*opened.upright(), sizing)


def decode_whole(
    source: ImageSource,
    options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
    room_for: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> Image.Image:
    """The upright RGB image at its full size, to take crops from. `room_for` is `decode`'s."""
    opened = OpenedImage(source, options=options)
    with room_for(opened.pixels_to_decode):
        image, _ = opened.upright()
    return image


def decode_crop(image: Image.Image, crop: Crop, sizing: SizePolicy) -> DecodedImage:
    """A part of an upright RGB image, as if that part had been sent as an image of its own.

    A part that is far larger than the model's input is always shrunk by a whole factor first. The
    exact resizing of an imported model would copy all of it.
    """
    factors = _surplus(crop.size, resized := sizing.resized(crop.size))
    if factors == (1, 1) or (not sizing.reduced_decoding and max(factors) < _MIN_FORCED_FACTOR):
        return _shrunk(image.crop(crop), crop.size, sizing)
    pixels = _pixels(image.reduce(factors, crop), resized, sizing)
    return DecodedImage(pixels, crop.size, resized, sizing.canvas(resized))


def decode_file(path: Path, sizing: SizePolicy) -> DecodedImage:
    """Decodes a file. An `ImageError` names it."""
    try:
        return decode(path.read_bytes(), sizing)
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def _left_encoded(
    source: ImageSource, opened: OpenedImage, sizing: SizePolicy
) -> DecodedImage | None:
    """The JPEG as it came, for nvJPEG, if it is plain and the engine would do all its resizing.

    The file must end properly, since nvJPEG would accept a truncated one.
    """
    size = opened.plain_jpeg_size
    if not (size and isinstance(source, bytes) and source.endswith(JPEG_END)):
        return None
    resized = sizing.resized(size)
    if _surplus(size, resized) != (1, 1) or size.area > sizing.max_area_ratio * resized.area:
        return None
    file = np.frombuffer(bytearray(source), np.uint8)
    return DecodedImage(file, size, resized, sizing.canvas(resized))


def _surplus(size: Size, resized: Size) -> tuple[int, int]:
    """The whole factors by which the width and the height could be shrunk."""
    return max(1, size.width // resized.width), max(1, size.height // resized.height)


def _shrunk(image: Image.Image, original: Size, sizing: SizePolicy) -> DecodedImage:
    resized = sizing.resized(original)
    surplus = _surplus(Size(image.height, image.width), resized)
    if sizing.reduced_decoding and surplus != (1, 1):
        image = image.reduce(surplus)
    return DecodedImage(_pixels(image, resized, sizing), original, resized, sizing.canvas(resized))


def _pixels(
    image: Image.Image, resized: Size, sizing: SizePolicy
) -> NDArray[np.uint8] | NDArray[np.float32]:
    """The pixels to queue. They are resized here only if they are too large to wait as they are."""
    if image.width * image.height > sizing.max_area_ratio * resized.area:
        match sizing.resizing:
            case "detectron2":
                return resize_as_pillow(image, resized)
            case "mmdetection":
                return resize_as_opencv(image, resized)
            case "torchvision":
                return resize_as_torch(image, resized)
    return np.asarray(image)
