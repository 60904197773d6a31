"""Opens a file's bytes, or raw pixels, as an upright RGB image."""

import io
import logging
import warnings
from contextlib import suppress
from pathlib import Path

import pillow_heif
from PIL import AvifImagePlugin, Image

from roiserve.core.errors import ImageError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodeOptions, ImageSource, Size
from roiserve.images.jpeg import JPEG_START
from roiserve.images.orientation import Orientation, upright_size
from roiserve.images.readers import open_reader
from roiserve.images.size_policy import SizePolicy
from roiserve.system.resources import cores
from roiserve_common.limits import MAX_PIXELS
from roiserve_common.tiff_pages import is_tiff, tiff_pages

_JPEG_HEADER_BYTES = 128 << 10  # room for EXIF, whose thumbnail takes up to 64 KiB


def configure_codecs() -> None:
    """Sets the codecs' process-wide options. Only our own commands may, and not the library."""
    AvifImagePlugin.DEFAULT_MAX_THREADS = cores()
    heif = pillow_heif.options
    heif.DECODE_THREADS = min(4, cores())
    heif.THUMBNAILS = heif.DEPTH_IMAGES = heif.AUX_IMAGES = False
    # They quote from callers' files, or are about sizes that are within our own limit.
    warnings.filterwarnings("ignore", module="PIL|pillow_heif|tifffile|imagecodecs")
    for library in ("tifffile", "imagecodecs"):
        logging.getLogger(library).disabled = True


class OpenedImage:
    """An image whose header is read and within the limits. A bad file raises `ImageError`."""

    def __init__(
        self,
        source: ImageSource,
        shrink_for: SizePolicy | None = None,
        options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
    ) -> None:
        """A JPEG will be decoded no larger than `shrink_for` needs."""
        try:
            self._reader = reader = open_reader(source, shrink_for, options)
        except (ImageError, MemoryError):
            raise
        except Exception as error:
            raise _damage_error(error) from None
        self.orientation, self.pixels_to_decode = reader.orientation, reader.pixels_to_decode
        self.size = upright_size(reader.size, reader.orientation)
        """Upright, and unshrunk."""
        self.is_baseline_jpeg = reader.is_baseline_jpeg and reader.orientation is None
        """Whether it is an upright, baseline YCbCr JPEG that is being decoded whole."""

    def load(self) -> Image.Image:
        """The upright RGB image. Can be called once."""
        try:
            image = self._reader.load()
        except (ImageError, MemoryError):
            raise
        except Exception as error:
            raise _damage_error(error) from None
        finally:
            del self._reader  # which may hold the pixels in another form
        return image if self.orientation is None else image.transpose(self.orientation)


def read_header(path: Path) -> tuple[Size, Orientation]:
    """An image's upright size and its orientation.

    The start of a JPEG is enough. Other formats may keep either one after their pixels.
    """
    opened = None
    try:
        with path.open("rb") as file:
            start = file.read(_JPEG_HEADER_BYTES)
            if start.startswith(JPEG_START):
                with suppress(ImageError):  # its metadata may be longer
                    opened = OpenedImage(start)
            opened = opened or OpenedImage(start + file.read())
    except OSError as error:
        raise ImageError(f"it cannot be opened: {error.strerror}") from error
    return opened.size, opened.orientation


def count_pages(source: ImageSource) -> int:
    """The number of a file's pages. Only a TIFF can have several, and none of them is opened."""
    if not (isinstance(source, bytes) and is_tiff(source)):
        return 1
    try:
        return len(tiff_pages(io.BytesIO(source)))
    except ValueError as error:
        raise ImageError(str(error)) from None


def _damage_error(cause: Exception) -> ImageError:
    """The error for a damaged file. Libraries raise many types, and may quote from the file."""
    if isinstance(cause, Image.DecompressionBombError):  # by default, its limit is above ours
        limit = min(MAX_PIXELS, 2 * int(Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        return ImageError(f"the image has more than {limit:,} pixels")
    return ImageError(f"the image is damaged or truncated: {str(cause).strip()[:200]}")
