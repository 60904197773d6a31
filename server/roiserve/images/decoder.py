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

_ALWAYS_REDUCE_FACTOR = 3
PixelReserver = Callable[[int], AbstractContextManager[object]]
"""Is given the number of pixels to decode, and is held for as long as they exist."""


def max_decoded_bytes(sizing: SizePolicy) -> int:
    """The most memory that a decoded image can take, unless `reduced_decoding` was turned off."""
    return 3 * sizing.max_area_ratio * sizing.short_side * sizing.long_side


def decode(
    source: ImageSource,
    sizing: SizePolicy,
    options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
    reserve_pixels: PixelReserver = nullcontext,
) -> DecodedImage:
    """Reads one image, or raises `ImageError` with the cause."""
    opened = OpenedImage(source, sizing if sizing.reduced_decoding else None, options)
    sizing.require_fits(opened.size)
    if sizing.decodes_jpegs_on_device and (encoded := _keep_encoded(source, opened, sizing)):
        return encoded
    with reserve_pixels(opened.pixels_to_decode):
        return _downscale(opened.load(), opened.size, sizing)


def decode_full_size(
    source: ImageSource,
    options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
    reserve_pixels: PixelReserver = nullcontext,
) -> Image.Image:
    """The upright RGB image at its full size, to take crops from."""
    opened = OpenedImage(source, options=options)
    with reserve_pixels(opened.pixels_to_decode):
        return opened.load()


def decode_crop(image: Image.Image, crop: Crop, sizing: SizePolicy) -> DecodedImage:
    """A part of an upright RGB image, as if that part had been sent as an image of its own.

    A part that is far larger than the model's input is always shrunk by a whole factor first. The
    exact resizing of an imported model would copy all of it.
    """
    factors = _reduction_factors(crop.size, resized := sizing.resized(crop.size))
    if factors == (1, 1) or (not sizing.reduced_decoding and max(factors) < _ALWAYS_REDUCE_FACTOR):
        return _downscale(image.crop(crop), crop.size, sizing)
    pixels = _to_bounded_array(image.reduce(factors, crop), resized, sizing)
    return DecodedImage(pixels, crop.size, resized, sizing.canvas(resized))


def decode_file(
    path: Path, sizing: SizePolicy, options: DecodeOptions = DEFAULT_DECODE_OPTIONS
) -> DecodedImage:
    """Decodes a file. An `ImageError` names it."""
    try:
        return decode(path.read_bytes(), sizing, options)
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def _keep_encoded(
    source: ImageSource, opened: OpenedImage, sizing: SizePolicy
) -> DecodedImage | None:
    """The JPEG as it came, for nvJPEG, if it is plain and the engine would do all its resizing.

    The file must end properly, since nvJPEG would accept a truncated one.
    """
    if not (opened.is_baseline_jpeg and isinstance(source, bytes) and source.endswith(JPEG_END)):
        return None
    size, resized = opened.size, sizing.resized(opened.size)
    if (
        _reduction_factors(size, resized) != (1, 1)
        or size.area > sizing.max_area_ratio * resized.area
    ):
        return None
    file = np.frombuffer(bytearray(source), np.uint8)
    return DecodedImage(file, size, resized, sizing.canvas(resized))


def _reduction_factors(size: Size, resized: Size) -> tuple[int, int]:
    """The whole factors by which the width and the height could be shrunk."""
    return max(1, size.width // resized.width), max(1, size.height // resized.height)


def _downscale(image: Image.Image, original: Size, sizing: SizePolicy) -> DecodedImage:
    resized = sizing.resized(original)
    factors = _reduction_factors(Size(image.height, image.width), resized)
    if sizing.reduced_decoding and factors != (1, 1):
        image = image.reduce(factors)
    return DecodedImage(
        _to_bounded_array(image, resized, sizing), original, resized, sizing.canvas(resized)
    )


def _to_bounded_array(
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
