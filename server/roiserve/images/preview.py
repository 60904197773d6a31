"""An image for the page to draw boxes on.

Browsers cannot show every format that we read, and some ignore a file's orientation.
"""

import io

from roiserve.core.images import DecodeOptions, ImageSource
from roiserve.images.decoder import PixelReserver
from roiserve.images.loader import OpenedImage
from roiserve.images.size_policy import NativeSizePolicy

PREVIEW_SIDE = 1600
LARGE_PREVIEW_SIDE = 4096
"""For zooming and saving. A phone's browser may refuse a larger canvas."""


def preview_jpeg(
    source: ImageSource, options: DecodeOptions, max_side: int, reserve_pixels: PixelReserver
) -> bytes:
    """The upright image as the model gets it, shrunk if it is large."""
    sizing = NativeSizePolicy(max_side, max_side, canvas_step=1, reduced_decoding=True)
    opened = OpenedImage(source, sizing, options)
    with reserve_pixels(opened.pixels_to_decode):
        image = opened.load()
        image.thumbnail((max_side, max_side))
    image.info.clear()  # or an orientation could be applied twice
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
