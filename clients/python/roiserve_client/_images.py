"""Converts an image in any accepted form to the file bytes or raw pixels that the API takes."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, Union, cast

import grpc
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from roiserve_client._pages import as_stored, read_head
from roiserve_client._pdf import Pdf, is_pdf
from roiserve_client._tiff import Tiff
from roiserve_client.results import Result
from roiserve_common.errors import Error, invalid
from roiserve_common.limits import MAX_IMAGE_BYTES
from roiserve_common.proto import messages
from roiserve_common.tiff_pages import is_tiff

MAP_SUFFIXES = {".jp2", ".img"}
"""Those of JPEG 2000 and Erdas Imagine, which GDAL reads and the server does not."""
_TAGS = ExifTags.Base


class _Array(Protocol):
    @property
    def __array_interface__(self) -> dict[str, Any]: ...


ImageLike = Union[str, os.PathLike[str], bytes, bytearray, memoryview, Image.Image, _Array]


def attach(image: ImageLike, bgr: bool, request: messages.DetectRequest) -> None:
    try:
        if tiff := _as_tiff(image):
            data = tiff.page(request.page if request.HasField("page") else None)
            request.ClearField("page")
        elif isinstance(image, (bytes, bytearray, memoryview)):
            data = bytes(image)
        elif isinstance(image, (str, os.PathLike)):
            data = read_image_file(Path(image))
        else:
            pil_image = image if isinstance(image, Image.Image) else _from_array(image, bgr)
            if _is_plain(pil_image):
                raw = request.raw_image
                raw.data, raw.format = pil_image.tobytes(), messages.PIXEL_FORMAT_RGB
                raw.width, raw.height = pil_image.size
                return
            data = _encode_png(pil_image)
    except (OSError, ValueError) as error:
        raise invalid(f"cannot read the image: {error}") from error
    if is_pdf(data):
        raise invalid("a PDF is read a page at a time: pass its path to `detect`, with `page`")
    _require_within_limit(len(data))
    request.image = data


def read_image_file(path: Path) -> bytes:
    """Refuses one that no call could take before reading it, since it may not fit in memory."""
    _require_within_limit(path.stat().st_size)
    return path.read_bytes()


def _require_within_limit(size: int) -> None:
    if size > MAX_IMAGE_BYTES:  # gRPC would end the whole stream or batch over it
        raise Error(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the image has {size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}",
        )


def as_pdf(image: ImageLike) -> Pdf | None:
    file = as_stored(image)
    return Pdf(file) if file and is_pdf(file) else None


def _as_tiff(image: ImageLike) -> Tiff | None:
    file = as_stored(image)
    return Tiff(file) if file and is_tiff(read_head(file)) else None


def _from_array(array: Any, bgr: bool) -> Image.Image:
    if not hasattr(array, "__array_interface__"):
        kind = type(array).__name__
        raise TypeError(f"image must be a path, bytes, a PIL image or an array, not {kind}")
    shape, dtype = (array.__array_interface__[key] for key in ("shape", "typestr"))
    if dtype != "|u1" or len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)) or 0 in shape:
        raise ValueError(
            f"an array must be uint8, and [height, width] grey, [height, width, 3] RGB or "
            f"[height, width, 4] RGBA; this one is {getattr(array, 'dtype', dtype)} {list(shape)}"
        )
    if shape[2:] == (1,):
        return Image.fromarray(array[..., 0])
    if bgr and shape[2:]:
        order = "BGRA"[: shape[2]]
        return Image.frombytes("RGBA"[: shape[2]], shape[1::-1], array.tobytes(), "raw", order)
    return Image.fromarray(array)


def _is_plain(image: Image.Image) -> bool:
    """Whether its pixels, as they are, are what the server would make of it."""
    image.load()
    fits = 3 * image.width * image.height <= MAX_IMAGE_BYTES
    is_rgb = image.mode == "RGB" and not image.has_transparency_data
    return fits and is_rgb and _orientation(image) == 1


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # unreadable EXIF is no reason to refuse the pixels
        if (orientation := image.getexif()[_TAGS.Orientation]) in range(2, 9):
            return int(orientation)
    return 1


def as_image(
    image: ImageLike,
    bgr: bool,
    result: Result | None = None,
    bands: Sequence[int] = (),
    range: Sequence[float] = (),
) -> Image.Image:
    """A new RGB image, in the frame of the image's boxes. A `result` says which page that is."""
    if pdf := as_pdf(image):
        if not (result and result.points_per_pixel):
            raise invalid("drawing a PDF needs the whole `Result`, which has its page and scale")
        return pdf.render(result.page, result.points_per_pixel).image
    if (tiff := _as_tiff(image)) and not tiff.is_one_image:
        image = tiff.page(result.page if result else None)
        tiff = Tiff(image)
    if tiff and (bands or range or not tiff.is_ordinary()):
        return _read_with_gdal(tiff, bands, range)
    if isinstance(image, (bytes, bytearray, memoryview)):
        image = _open(bytes(image))
    elif isinstance(image, (str, os.PathLike)):
        image = _open(Path(image).read_bytes())
    return _upright(image if isinstance(image, Image.Image) else _from_array(image, bgr))


def _read_with_gdal(tiff: Tiff, bands: Sequence[int], range: Sequence[float]) -> Image.Image:
    if not find_spec("rasterio"):
        raise invalid("this kind of TIFF needs the extra [geo], so run: pip install rasterio")
    from roiserve_client._rasters.tiff import tiff_image

    return tiff_image(tiff, bands, range)


def _open(data: bytes) -> Image.Image:
    is_jpeg = data.startswith(b"\xff\xd8")
    file = io.BytesIO(data + b"\xff\xd9" if is_jpeg else data)  # some cameras write no end marker
    with suppress(ImportError):  # the server's install has it, and the client's need not
        import pillow_heif

        if pillow_heif.is_supported(file):
            return pillow_heif.HeifImageFile(file)  # type: ignore[no-untyped-call]
    file.seek(0)
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        hint = "; a HEIC needs `pip install pillow-heif`" if data[4:8] == b"ftyp" else ""
        raise UnidentifiedImageError(f"Pillow cannot read this kind of file{hint}") from None


def _upright(image: Image.Image) -> Image.Image:
    if _is_plain(image):
        return image.copy()
    orientation, page = _orientation(image), Image.new("RGBA", image.size, "white")
    if image.mode.startswith("I;16"):
        image = _to_eight_bits(image.convert("I"))
    page.alpha_composite(image.convert("RGBA"))
    page.getexif()[_TAGS.Orientation] = orientation
    ImageOps.exif_transpose(page, in_place=True)
    return page.convert("RGB")


def _to_eight_bits(grey: Image.Image) -> Image.Image:
    """Like the server, this stretches an image that uses a small part of its range."""
    darkest, brightest = cast(tuple[int, int], grey.getextrema())
    if not 0 < brightest - darkest < 1 << 14:
        darkest, brightest = 0, 1 << 16
    return grey.point(lambda level: (level - darkest) * (255 / (brightest - darkest)))


def _encode_png(image: Image.Image) -> bytes:
    if image.mode in ("I", "F"):
        raise ValueError(f"mode {image.mode} has no known white; convert the image to 8 bits")
    tags = getattr(image, "tag_v2", None) if image.mode.startswith("I;16") else None
    if tags and (tags.get(_TAGS.BitsPerSample), tags.get(_TAGS.PhotometricInterpretation)) != (
        (16,),
        1,
    ):
        raise ValueError("this TIFF's tones are in its tags; send the file itself")
    exif = Image.Exif()
    exif[_TAGS.Orientation] = _orientation(image)
    if not image.mode.startswith("I;16"):  # `convert` would clip those; the server scales them
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, exif=exif)
    return buffer.getvalue()
