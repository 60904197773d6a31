"""Whatever holds an image, to the encoded bytes that the API takes."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import grpc
from PIL import ExifTags, Image

from roiserve_client._errors import Error


class _Array(Protocol):
    @property
    def __array_interface__(self) -> dict[str, Any]: ...


ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | _Array


def encoded(image: ImageLike) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    try:
        if isinstance(image, str | os.PathLike):
            return Path(image).read_bytes()
        return _lossless(image if isinstance(image, Image.Image) else _from_array(image))
    except (OSError, ValueError) as error:
        raise Error(grpc.StatusCode.INVALID_ARGUMENT, f"cannot read the image: {error}") from error


def _from_array(array: Any) -> Image.Image:
    if not hasattr(array, "__array_interface__"):
        kind = type(array).__name__
        raise TypeError(f"image must be a path, bytes, a PIL image or an array, not {kind}")
    shape, dtype = (array.__array_interface__[key] for key in ("shape", "typestr"))
    if dtype != "|u1" or len(shape) < 2 or shape[2:] not in ((), (3,), (4,)) or 0 in shape:
        raise ValueError(
            f"an array must be uint8, and [height, width] grey, [height, width, 3] RGB or "
            f"[height, width, 4] RGBA; this one is {getattr(array, 'dtype', dtype)} {list(shape)}"
        )
    return Image.fromarray(array)


def _lossless(image: Image.Image) -> bytes:
    if image.mode in ("I", "F"):
        raise ValueError(f"mode {image.mode} has no known white; convert the image to 8 bits")
    image.load()
    exif = Image.Exif()
    with suppress(Exception):  # unreadable EXIF is no reason to refuse the pixels
        if (orientation := image.getexif()[ExifTags.Base.Orientation]) in range(2, 9):
            exif[ExifTags.Base.Orientation] = int(orientation)
    if not image.mode.startswith("I;16"):  # `convert` would clip those; the server scales them
        image = image.convert("RGB")
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, exif=exif)
    return buffer.getvalue()
