"""Draws boxes, captions, masks and keypoints on an image."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from itertools import cycle
from operator import mul

from PIL import Image, ImageColor, ImageDraw

from roiserve_client._images import ImageLike, as_image
from roiserve_client.results import Detection, Result
from roiserve_common.bands import parse_bands, parse_range
from roiserve_common.drawing import CaptionedBox, draw_boxes, line_width
from roiserve_common.errors import invalid
from roiserve_common.masks import Mask, run_lengths

_MASK_OPACITY = 115  # of 255
# Twenty colours that differ in hue or in lightness. A class's number picks one.
_PALETTE = (
    *("#ff3b30", "#00b8ff", "#ffd60a", "#b04dff", "#00c853", "#ff8a00", "#2b50ff", "#ff7ad9"),
    *("#00796b", "#b6ff3d", "#8d4a1f", "#a8ffe8", "#d1006f", "#ffd2b0", "#00e5d4", "#7a7a00"),
    *("#c9b8ff", "#7f0000", "#1a237e", "#9e9e9e"),
)


def draw(
    image: ImageLike,
    found: Result | Sequence[Detection],
    *,
    bgr: bool = False,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
) -> Image.Image:
    """A new upright RGB image, with the objects that were found in it drawn on.

    Args:
        image: What was given to `detect`.
        found: Its result, or some of that result's detections. A page needs the result.
        bgr: Whether an array has blue first, as OpenCV's do.
        bands: For a TIFF, the `bands` of the call or of its model, if either has them.
        range: Likewise, its `range`.
    """
    detections = found.detections if isinstance(found, Result) else found
    try:
        shown, levels = parse_bands(bands) if bands else (), parse_range(range) if range else ()
    except ValueError as error:
        raise invalid(str(error)) from None
    pil_image = as_image(image, bgr, found if isinstance(found, Result) else None, shown, levels)
    for detection in reversed(detections):
        if detection.mask:
            _tint(pil_image, detection.mask, ImageColor.getrgb(_colour(detection)))
    pen, radius = ImageDraw.Draw(pil_image), 1.5 * line_width(pil_image)
    for detection in detections:
        for x, y, _ in detection.keypoints or ():
            pen.circle((x, y), radius, fill=_colour(detection), outline="black")
    draw_boxes(
        pil_image, [CaptionedBox(x.box, f"{x.label} {x.score:.2f}", _colour(x)) for x in detections]
    )
    return pil_image


def _colour(detection: Detection) -> str:
    number = detection.class_id
    if number is None:
        number = zlib.crc32(detection.label.encode(errors="replace"))
    return _PALETTE[number % len(_PALETTE)]


def _tint(image: Image.Image, mask: Mask, colour: tuple[int, ...]) -> None:
    """Colours a mask's pixels. Only the columns that it reaches are decoded."""
    height, (before, *runs) = mask.size[0], run_lengths(mask)
    first_column, first_row = divmod(before, height)
    runs = runs[:-1] if len(runs) % 2 == 0 else runs  # the background after the object
    if runs:
        values = cycle([bytes([_MASK_OPACITY]), bytes(1)])
        columns = bytes(first_row) + b"".join(map(mul, values, runs))
        width = math.ceil(len(columns) / height)
        turned = Image.frombytes("L", (height, width), columns.ljust(height * width, bytes(1)))
        image.paste(colour, (first_column, 0), turned.transpose(Image.Transpose.TRANSPOSE))
