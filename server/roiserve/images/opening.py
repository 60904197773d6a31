"""Opens a file's bytes, or raw pixels, as an upright RGB picture."""

import io
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pillow_heif
from PIL import AvifImagePlugin, ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from roiserve.core.errors import ImageError
from roiserve.core.images import RawImage, Size, Source
from roiserve.images.layouts import (
    check_samples,
    has_deep_colour,
    load_low_bytes,
    tiff_tags,
    unsupported_tiff,
)
from roiserve.images.mending import with_jpeg_ending, without_metadata
from roiserve.images.planes import Planes
from roiserve.images.sizing import Sizing
from roiserve.images.tones import deep_grey_to_bytes, on_white, stretch_deep_colour
from roiserve.system.resources import cores

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF")
MAX_PIXELS = 128_000_000
_MAX_SIDE = 1_000_000  # each row costs memory and time of its own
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
_JPEG_FORMATS = ("JPEG", "MPO")
_PILLOW_FORMATS = tuple(name for name in FORMATS if name != "HEIF")


def configure_codecs() -> None:
    """Sets the codecs' process-wide options. Only our own commands may, and not the library."""
    AvifImagePlugin.DEFAULT_MAX_THREADS = cores()
    heif = pillow_heif.options
    heif.DECODE_THREADS = min(4, cores())
    heif.THUMBNAILS = heif.DEPTH_IMAGES = heif.AUX_IMAGES = False
    # They quote from callers' files, or are about sizes that are within our own limit.
    warnings.filterwarnings("ignore", module="PIL|pillow_heif")


class OpenedImage:
    """An image whose header has been read, and is within the limits. Faults raise `ImageError`."""

    def __init__(self, source: Source, shrink_for: Sizing | None = None) -> None:
        """A JPEG will be decoded no larger than `shrink_for` needs."""
        self._data, self._planes, self._shrink_for = b"", None, shrink_for
        if isinstance(source, RawImage):
            image = _open_raw(source)
        else:
            self._data, self._planes, image = _open_file(source)
        self._size = Size(image.height, image.width)
        if self._size.area > MAX_PIXELS:
            raise ImageError(f"the image has more than {MAX_PIXELS:,} pixels")
        if max(image.size) > _MAX_SIDE:
            raise ImageError(f"the image has a side of more than {_MAX_SIDE:,} pixels")
        self._image = self._prepared(image)

    @property
    def size(self) -> Size:
        """The upright size. It misses a PNG's orientation, if that comes after the pixels."""
        image = self._image
        is_known = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        return _turned(self._size, _turn_to_upright(image) if is_known else None)

    @property
    def pixels_to_decode(self) -> int:
        """The pixels that decoding will hold. A progressive JPEG holds all, even when shrunk."""
        image = self._image
        return self._size.area if image.info.get("progressive") else image.width * image.height

    @property
    def plain_jpeg_size(self) -> Size | None:
        """Its size, if it is an upright, baseline YCbCr JPEG that is being decoded whole."""
        image = self._image
        plain = (
            (image.format, image.mode, image.size) == ("JPEG", "RGB", self._size[::-1])
            and image.info.get("adobe_transform", 1) == 1
            and not image.info.get("progressive")
            and _turn_to_upright(image) is None
        )
        return self._size if plain else None

    def upright(self) -> tuple[Image.Image, Size]:
        """The RGB picture, and the size that it has unshrunk. Can be called once."""
        try:
            image, turn = self._load()
            if image.mode.startswith("I;16"):  # each step frees the pixels of the one before
                image = deep_grey_to_bytes(image)
            image = on_white(image)
        except MemoryError:
            raise
        except Exception as error:
            raise _damaged(error) from None
        return image if turn is None else image.transpose(turn), _turned(self._size, turn)

    def _load(self) -> tuple[Image.Image, Image.Transpose | None]:
        """The picture with 8-bit colours or any grey, and the turn that would make it upright."""
        image = self._image
        del self._image
        if planes := self._planes:
            image = planes.load()
            if planes.has_deep_colour:
                stretch_deep_colour(image, partial(planes.load, low_bytes=True))
            return image, None
        is_deep_colour = has_deep_colour(image)
        try:
            image.load()
        except Exception:
            if image.format not in ("PNG", *_JPEG_FORMATS):
                raise
            image.close()
            self._data = self._mended(image)
            image = self._load_again(self._data)
        turn = _turn_to_upright(image)
        if is_deep_colour:
            stretch_deep_colour(image, partial(self._load_again, self._data, low_bytes=True))
        return image, turn

    def _mended(self, image: Image.Image) -> bytes:
        if image.format == "PNG":  # its metadata may follow its pixels
            return without_metadata(self._data)
        progressive = bool(image.info.get("progressive"))
        # A shrunk picture would not show that a progressive file's last scans are missing.
        load = partial(self._load_again, shrunk=not progressive)
        return with_jpeg_ending(self._data, progressive, load)

    def _load_again(self, data: bytes, shrunk: bool = True, low_bytes: bool = False) -> Image.Image:
        image = _identify(io.BytesIO(data))
        if shrunk:
            self._prepared(image)
        if low_bytes:
            return load_low_bytes(image)
        image.load()
        return image

    def _prepared(self, image: Image.Image) -> Image.Image:
        if image.format in _JPEG_FORMATS and self._shrink_for:
            image.draft(None, self._shrink_for.resized(self._size)[::-1])
        elif isinstance(image, TiffImageFile):
            check_samples(image)
            if not isinstance(image.info.get("xmp", b""), bytes):  # Pillow would fail on it
                del image.info["xmp"]
        return image


def read_header(path: Path) -> tuple[Size, Image.Transpose | None]:
    """An image's upright size, and the turn that makes it so."""
    try:
        with path.open("rb") as file, _identify(file) as image:
            return _upright_size(image)
    except Exception:  # the whole file may be mended, or else shows the cause
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ImageError(f"it cannot be opened: {error.strerror}") from error
        _, _, mended = _open_file(data)
        return _upright_size(mended)


def _upright_size(image: Image.Image) -> tuple[Size, Image.Transpose | None]:
    turn = None if image.format == "TIFF" else _turn_to_upright(image)
    return _turned(Size(image.height, image.width), turn), turn


def _identify(file: BinaryIO) -> ImageFile:
    """`Image.open` for our formats. HEIF's plugin is not registered, which would change Pillow."""
    try:
        return Image.open(file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise
    return pillow_heif.HeifImageFile(file)  # type: ignore[no-untyped-call]


def _open_file(data: bytes) -> tuple[bytes, Planes | None, Image.Image]:
    """The file as it could be opened, perhaps without its metadata; any planes; and its header."""
    if not data:
        raise ImageError("the image is empty")
    try:
        planes = Planes.of(data)
        return data, planes, planes.open_plane(0) if planes else _identify(io.BytesIO(data))
    except Image.DecompressionBombError:  # by default, Pillow's limit is above ours
        limit = min(MAX_PIXELS, 2 * int(Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise ImageError(f"the image has more than {limit:,} pixels") from None
    except Exception as error:
        with suppress(Exception):
            if (bare := without_metadata(data)) != data:
                return bare, None, _identify(io.BytesIO(bare))
        raise _unreadable(data, error) from None


def _unreadable(data: bytes, error: Exception) -> ImageError:
    """Why a file's header cannot be read. A sound file of a kind that we lack is not damaged."""
    if data.startswith(b"MM\0+"):
        return ImageError("a big-endian BigTIFF is not supported; save it as little-endian")
    if tags := tiff_tags(data):
        return unsupported_tiff(tags)
    if not isinstance(error, UnidentifiedImageError):
        return _damaged(error)
    for name in _PILLOW_FORMATS:
        open_as, starts_like = Image.OPEN[name]
        if len(data) >= 16 and starts_like and starts_like(data[:16]):
            try:
                open_as(io.BytesIO(data), "")  # `Image.open` hides the cause
            except Exception as cause:
                if str(cause).startswith("cannot handle"):  # such as 12-bit samples
                    return ImageError(f"this kind of {name} is not supported: we {cause}")
            return _damaged(f"its {name} header cannot be read")
    return ImageError(f"the data is not an image in any of {', '.join(FORMATS)}")


def _open_raw(raw: RawImage) -> Image.Image:
    height, width = raw.size
    if min(raw.size) < 1:
        raise ImageError(f"raw pixels need a width and a height, not {width} by {height}")
    if len(raw.data) != 3 * width * height:
        raise ImageError(
            f"{width} by {height} raw pixels take {3 * width * height:,} bytes, "
            f"not {len(raw.data):,}"
        )
    return Image.frombytes("RGB", (width, height), raw.data, "raw", "BGR" if raw.bgr else "RGB")


def _damaged(cause: Exception | str) -> ImageError:
    """The error for a damaged file. Pillow raises many types for those, and may quote from them."""
    return ImageError(f"the image is damaged or truncated: {str(cause).strip()[:200]}")


def _turned(size: Size, turn: Image.Transpose | None) -> Size:
    return Size(size.width, size.height) if turn in _QUARTER_TURNS else size


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    """The turn or flip that the image's orientation tag asks for.

    `ImageOps.exif_transpose` rewrites every tag, so one odd tag would fail a sound photo. A TIFF
    needs no turn: Pillow loads it upright, and reports that size from the start.
    """
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show such a photo as it is stored
        return None
