"""A reader for each format. It reads the header when it is made, and the pixels on demand."""

import io
from collections.abc import Callable
from functools import partial
from typing import Protocol

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from roiserve.core.errors import ImageError
from roiserve.core.images import DecodeOptions, ImageSource, RawImage, Size
from roiserve.images import containers
from roiserve.images.jpeg import JPEG_START, JpegHeader, parse_jpeg, repair_missing_eoi
from roiserve.images.limits import check_size, page_index
from roiserve.images.orientation import Orientation, read_orientation
from roiserve.images.rgb_conversion import COLOURS_BY_COUNT, RgbConverter, SampleLayout, to_rgb
from roiserve.images.size_policy import SizePolicy
from roiserve_common.tiff_pages import is_tiff

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF")
_PNG_DEPTH = slice(24, 25)
_AVIF_BRANDS = (b"avif", b"avis")
_BMP_RLE_COMPRESSIONS = (1, 2)
_MAX_RUN_LENGTH_PIXELS, _MAX_RUN_LENGTH_BYTES = 4_000_000, 2 << 20  # Pillow loops over them


class Reader(Protocol):
    size: Size
    """As it is stored."""
    orientation: Orientation
    pixels_to_decode: int
    """The pixels that decoding will hold, or as many ordinary ones as would cost the same."""
    is_baseline_jpeg: bool
    """Whether it is a baseline YCbCr JPEG that is being decoded whole, and as it is."""

    def load(self) -> Image.Image:
        """The RGB image, not yet upright."""


def open_reader(
    source: ImageSource, shrink_for: SizePolicy | None, options: DecodeOptions
) -> Reader:
    """Raises `ImageError`, or for a damaged file whatever its library does."""
    if isinstance(source, bytes) and is_tiff(source):
        from roiserve.images.tiff import TiffReader  # slow to import

        return TiffReader(source, options)
    page_index(options.page, count=1)
    if isinstance(source, RawImage):
        return _PillowReader(_open_raw(source), options)
    if source.startswith(JPEG_START):
        return _JpegReader(source, shrink_for, options)
    if source.startswith(containers.PNG_START):
        stripped, orientation = containers.strip_png(source)
        if stripped[_PNG_DEPTH] == b"\x10":
            return _Png16Reader(stripped, options, orientation)
        return _PillowReader(PngImageFile(io.BytesIO(stripped)), options, orientation)
    image = _open_other(source)
    orientation = read_orientation(image.info.get("exif") or b"", image.info.get("xmp") or b"")
    return _PillowReader(image, options, orientation)


class _PillowReader:
    is_baseline_jpeg = False

    def __init__(
        self, image: Image.Image, options: DecodeOptions, orientation: Orientation = None
    ) -> None:
        self._image, self._options, self.orientation = image, options, orientation
        self.size = check_size(Size(image.height, image.width))
        self.pixels_to_decode = self.size.area

    def load(self) -> Image.Image:
        self._image.load()
        return to_rgb(self._image, self._options)


class _JpegReader(_PillowReader):
    def __init__(self, data: bytes, shrink_for: SizePolicy | None, options: DecodeOptions) -> None:
        self._data = data
        self._jpeg = jpeg = parse_jpeg(data)
        super().__init__(image := _open_jpeg(jpeg, data), options, jpeg.orientation)
        self._draft_size = shrink_for.resized(self.size) if shrink_for else None
        if self._draft_size:
            image.draft(None, self._draft_size[::-1])
        if len(jpeg.scans) == 1 and not jpeg.is_progressive:  # others hold all, even when shrunk
            self.pixels_to_decode = image.width * image.height
            self.is_baseline_jpeg = (
                (image.mode, self.pixels_to_decode) == ("RGB", self.size.area)
                and image.info.get("adobe_transform", 1) == 1
                and not (options.bands or options.range)
            )

    def load(self) -> Image.Image:
        try:
            self._image.load()
        except OSError:
            self._image.close()
            # A shrunk image would not show that a progressive file's last scans are missing.
            size = None if self._jpeg.is_progressive else self._draft_size
            load = partial(_load_jpeg, self._jpeg, draft_size=size)
            repaired = repair_missing_eoi(self._data, self._jpeg, load)
            self._image = _load_jpeg(self._jpeg, repaired, self._draft_size)
        return super().load()


class _Png16Reader(_PillowReader):
    """A PNG of 16 bits, whose colours Pillow would cut to 8."""

    def __init__(self, data: bytes, options: DecodeOptions, orientation: Orientation) -> None:
        super().__init__(PngImageFile(io.BytesIO(data)), options, orientation)
        self._data = data
        self.pixels_to_decode *= 1 if self._image.mode.startswith("I") else 2

    def load(self) -> Image.Image:
        samples = np.atleast_3d(imagecodecs.png_decode(self._data))
        layout = SampleLayout(COLOURS_BY_COUNT[samples.shape[2]], bits=16)
        converter = RgbConverter(layout, self._options)
        if converter.bands != list(range(samples.shape[2])):
            samples = samples[..., converter.bands]
        return converter.convert(samples)


def _open_jpeg(jpeg: JpegHeader, data: bytes) -> JpegImageFile:
    try:
        image = JpegImageFile(io.BytesIO(jpeg.stub))
    except SyntaxError as error:
        if str(error).startswith("cannot handle"):  # such as 12-bit samples, which are no damage
            raise ImageError(f"this kind of JPEG is not supported: we {error}") from None
        raise
    image.fp = io.BytesIO(data)
    # Given a part at a time, the decoder would start a long run of padding again for each.
    image.decodermaxblock = len(data)
    return image


def _load_jpeg(jpeg: JpegHeader, data: bytes, draft_size: Size | None) -> Image.Image:
    image = _open_jpeg(jpeg, data)
    if draft_size:
        image.draft(None, draft_size[::-1])
    image.load()
    return image


def _open_other(data: bytes) -> Image.Image:
    if not data:
        raise ImageError("the image is empty")
    if data.startswith((b"GIF87a", b"GIF89a")):
        return GifImageFile(io.BytesIO(containers.strip_gif(data)))
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        containers.check_webp(data)
        return WebPImageFile(io.BytesIO(data))
    if data.startswith(b"BM"):
        return _open_bmp(data)
    if data.startswith(b"ftyp", 4):
        brands = data[8 : min(int.from_bytes(data[:4]), 256)]
        if any(brand in brands for brand in _AVIF_BRANDS):
            return AvifImageFile(io.BytesIO(containers.strip_avif(data)))
        if pillow_heif.is_supported(data[:256]):
            containers.check_heif_item_count(data)
            open_heif: Callable[[io.BytesIO], Image.Image] = pillow_heif.HeifImageFile
            return open_heif(io.BytesIO(data))
    raise ImageError(f"the data is not an image in any of {', '.join(FORMATS)}")


def _open_bmp(data: bytes) -> Image.Image:
    image = BmpImageFile(io.BytesIO(data))
    is_large = image.width * image.height > _MAX_RUN_LENGTH_PIXELS
    if image.info["compression"] in _BMP_RLE_COMPRESSIONS and (
        is_large or len(data) > _MAX_RUN_LENGTH_BYTES
    ):
        raise ImageError(
            f"the run-length BMP has more than {_MAX_RUN_LENGTH_PIXELS:,} pixels or "
            f"{_MAX_RUN_LENGTH_BYTES:,} bytes; save it as a PNG"
        )
    return image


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
