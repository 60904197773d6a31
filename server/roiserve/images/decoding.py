"""Encoded bytes to the pixels that an engine takes."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from roiserve.errors import ImageError
from roiserve.images.sizing import Size, Sizing

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
MAX_PIXELS = 128_000_000
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

# Pillow only warns at this size, and refuses at twice it. `decode` refuses in between.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


@dataclass(frozen=True)
class DecodedImage:
    pixels: NDArray[np.uint8]
    """Upright RGB, [height, width, 3]. Smaller than `original` after reduced decoding."""
    original: Size
    """The upright image's size: the frame of the boxes that the caller gets."""
    resized: Size
    canvas: Size


def decode(data: bytes, sizing: Sizing) -> DecodedImage:
    """Reads one image, or raises `ImageError` with the cause."""
    if not data:
        raise ImageError("the image is empty")
    try:
        return _decode(Image.open(io.BytesIO(data), formats=FORMATS), sizing)
    except UnidentifiedImageError:
        raise ImageError(f"the data is not an image in any of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"the image has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise ImageError(f"the image is damaged: {error}") from error


def _decode(image: Image.Image, sizing: Sizing) -> DecodedImage:
    stored = Size(image.height, image.width)
    if stored.height * stored.width > MAX_PIXELS:
        raise Image.DecompressionBombError
    if sizing.reduced_decoding:
        image.draft(None, sizing.resized(stored)[::-1])
    image.load()
    # Pillow turns a TIFF upright by itself, and reports that size from the start.
    sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
    original = Size(stored.width, stored.height) if sideways else stored
    ImageOps.exif_transpose(image, in_place=True)
    image = to_rgb(image)

    resized = sizing.resized(original)
    surplus = min(image.height // resized.height, image.width // resized.width)
    if sizing.reduced_decoding and surplus > 1:
        image = image.reduce(surplus)
    return DecodedImage(np.array(image), original, resized, sizing.canvas(resized))


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":  # straight to RGB, Pillow warns of the palette's transparency
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
