"""An image for the page to draw boxes on.

Browsers cannot show every format that we read, and some ignore a file's orientation.
"""

import io

from roiserve.core.images import DecodeOptions, ImageSource
from roiserve.images.decoder import PixelReserver
from roiserve.images.loader import OpenedImage
from roiserve.images.size_policy import NativeSizePolicy

_MAX_SIDE = 1600
MAX_PREVIEW_BYTES = 3 * _MAX_SIDE**2
_SIZING = NativeSizePolicy(_MAX_SIDE, _MAX_SIDE, canvas_step=1, reduced_decoding=True)


def preview_jpeg(
    source: ImageSource, options: DecodeOptions, reserve_pixels: PixelReserver
) -> bytes:
    """The upright image as the model gets it, shrunk if it is large."""
    opened = OpenedImage(source, _SIZING, options)
    with reserve_pixels(opened.pixels_to_decode):
        image = opened.load()
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    image.info.clear()  # or an orientation could be applied twice
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
