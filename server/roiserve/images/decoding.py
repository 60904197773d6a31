"""Encoded bytes to the pixels that an engine takes."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from roiserve.errors import ImageError
from roiserve.images.opencv_resize import resize_as_opencv
from roiserve.images.sizing import Size, Sizing

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
MAX_PIXELS = 128_000_000
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}

# Pillow only warns at this size, and refuses at twice it. We refuse in between.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


@dataclass(frozen=True)
class DecodedImage:
    pixels: NDArray[np.uint8]
    """Upright RGB, [height, width, 3]. It may have been resized, partly or all the way."""
    original: Size
    """The upright image's size: the frame of the boxes that the caller gets."""
    resized: Size
    canvas: Size


def decode(data: bytes, sizing: Sizing) -> DecodedImage:
    """Reads one image, or raises `ImageError` with the cause."""
    image, original = open_upright(data, sizing if sizing.reduced_decoding else None)
    resized = sizing.resized(original)
    surplus = (max(1, image.width // resized.width), max(1, image.height // resized.height))
    if sizing.reduced_decoding and surplus != (1, 1):
        image = image.reduce(surplus)
    # These two resize 8-bit pixels. The others leave it to the engine, which uses floats.
    if sizing.resizing == "detectron2":  # across and then down, as Pillow did before version 13
        for size in ((resized.width, image.height), (resized.width, resized.height)):
            image = image.resize(size, Image.Resampling.BILINEAR)
    pixels = np.array(image)
    if sizing.resizing == "mmdetection":
        pixels = resize_as_opencv(pixels, resized)
    return DecodedImage(pixels, original, resized, sizing.canvas(resized))


def read_header(path: Path) -> tuple[Size, Image.Transpose | None]:
    """An image's upright size, and the turn that makes it so."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            turn = None if image.format == "TIFF" else _turn_to_upright(image)
            return _turned(Size(image.height, image.width), turn), turn
    except Exception as error:  # as in `open_upright`
        raise ImageError(f"it is not an image in any of {', '.join(FORMATS)}") from error


def open_upright(data: bytes, shrink_for: Sizing | None = None) -> tuple[Image.Image, Size]:
    """An RGB image and its full size. A JPEG is decoded no larger than `shrink_for` needs."""
    if not data:
        raise ImageError("the image is empty")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        size = Size(image.height, image.width)
        if size.height * size.width > MAX_PIXELS:
            raise Image.DecompressionBombError
        if shrink_for:
            image.draft(None, shrink_for.resized(size)[::-1])
        image.load()
    except UnidentifiedImageError:
        raise ImageError(f"the data is not an image in any of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"the image has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise ImageError(f"the image is damaged: {error}") from error

    turn = _turn_to_upright(image)
    if turn is not None:
        image = image.transpose(turn)
    return _to_rgb(image), _turned(size, turn)


def _turned(size: Size, turn: Image.Transpose | None) -> Size:
    return Size(size.width, size.height) if turn in _QUARTER_TURNS else size


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` rewrites every tag, so one odd tag would fail a sound photo.

    A TIFF needs no turn: Pillow loads it upright, and reports that size from the start.
    """
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show such a photo as it is stored
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ImageError("the image has signed, 32-bit or float samples, whose white is unknown")
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)  # alpha is dropped, and Pillow would warn of this kind
    return image if image.mode == "RGB" else image.convert("RGB")
