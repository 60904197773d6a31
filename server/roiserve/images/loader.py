"""Opens a file's bytes, or raw pixels, as an upright RGB image."""

import logging
import warnings
from pathlib import Path

import pillow_heif
from PIL import AvifImagePlugin, Image

from roiserve.core.errors import ImageError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodeOptions, ImageSource, Size
from roiserve.images.orientation import Turn, turned
from roiserve.images.readers import reader_for
from roiserve.images.size_policy import SizePolicy
from roiserve.system.resources import cores
from roiserve_common.limits import MAX_PIXELS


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
    """An image whose header has been read, and is within the limits. Faults raise `ImageError`."""

    size: Size
    """Upright, and unshrunk."""
    pixels_to_decode: int
    plain_jpeg_size: Size | None
    """Its size, if it is an upright, baseline YCbCr JPEG that is being decoded whole."""

    def __init__(
        self,
        source: ImageSource,
        shrink_for: SizePolicy | None = None,
        options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
    ) -> None:
        """A JPEG will be decoded no larger than `shrink_for` needs."""
        try:
            self._reader = reader = reader_for(source, shrink_for, options)
        except (ImageError, MemoryError):
            raise
        except Exception as error:
            raise _damaged(error) from None
        self.turn, self.pixels_to_decode = reader.turn, reader.pixels_to_decode
        self.size = turned(reader.size, reader.turn)
        self.plain_jpeg_size = self.size if reader.plain_jpeg and reader.turn is None else None

    def upright(self) -> tuple[Image.Image, Size]:
        """The RGB image, and the size that it has unshrunk. Can be called once."""
        try:
            image = self._reader.load()
        except (ImageError, MemoryError):
            raise
        except Exception as error:
            raise _damaged(error) from None
        finally:
            del self._reader  # which may hold the pixels in another form
        return image if self.turn is None else image.transpose(self.turn), self.size


def read_header(path: Path) -> tuple[Size, Turn]:
    """An image's upright size, and the turn that makes it so."""
    try:
        opened = OpenedImage(path.read_bytes())
    except OSError as error:
        raise ImageError(f"it cannot be opened: {error.strerror}") from error
    return opened.size, opened.turn


def _damaged(cause: Exception) -> ImageError:
    """The error for a damaged file. Libraries raise many types, and may quote from the file."""
    if isinstance(cause, Image.DecompressionBombError):  # by default, its limit is above ours
        limit = min(MAX_PIXELS, 2 * int(Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        return ImageError(f"the image has more than {limit:,} pixels")
    return ImageError(f"the image is damaged or truncated: {str(cause).strip()[:200]}")
