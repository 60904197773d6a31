"""Draws boxes, captions, masks and keypoints on an image."""

import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import cycle
from operator import mul
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw

from roiserve_client._bands import checked_bands, checked_range
from roiserve_client._errors import invalid
from roiserve_client._fonts import runs_of
from roiserve_client._images import ImageLike, as_image
from roiserve_client._masks import Mask, run_lengths
from roiserve_client._results import Box, Detection, Result
from roiserve_client._text import printable

_MASK_OPACITY = 115  # of 255
_MAX_CAPTIONS = 500
# Twenty colours that differ in hue or in lightness. A class's number picks one.
_PALETTE = (
    *("#ff3b30", "#00b8ff", "#ffd60a", "#b04dff", "#00c853", "#ff8a00", "#2b50ff", "#ff7ad9"),
    *("#00796b", "#b6ff3d", "#8d4a1f", "#a8ffe8", "#d1006f", "#ffd2b0", "#00e5d4", "#7a7a00"),
    *("#c9b8ff", "#7f0000", "#1a237e", "#9e9e9e"),
)


class Outlined(NamedTuple):
    """A box to draw."""

    box: Box
    caption: str
    colour: str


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
        shown, tones = checked_bands(bands) if bands else (), checked_range(range) if range else ()
    except ValueError as error:
        raise invalid(str(error)) from None
    picture = as_image(image, bgr, found if isinstance(found, Result) else None, shown, tones)
    for one in reversed(detections):
        if one.mask:
            _tint(picture, one.mask, ImageColor.getrgb(_colour(one)))
    pen, radius = ImageDraw.Draw(picture), 1.5 * _line_width(picture)
    for one in detections:
        for x, y, _ in one.keypoints or ():
            pen.circle((x, y), radius, fill=_colour(one), outline="black")
    draw_boxes(
        picture, [Outlined(x.box, f"{x.label} {x.score:.2f}", _colour(x)) for x in detections]
    )
    return picture


def draw_boxes(image: Image.Image, boxes: Sequence[Outlined]) -> None:
    """Draws in place. Earlier captions get the best places, and one with no room is left out."""
    pen, line = ImageDraw.Draw(image), _line_width(image)
    for box, _, colour in reversed(boxes):
        pen.rectangle(box, outline=colour, width=line)
    taken: list[Box] = []
    for box, caption, colour in boxes[:_MAX_CAPTIONS]:
        runs = runs_of(printable(caption), 6 * line + 1)
        length = sum(pen.textlength(text, font) for text, font in runs)
        width, height = math.ceil(length) + 2 * line, 8 * line + 1
        places = _places_beside(box, width, height, image)
        if place := next((one for one in places if not _overlaps(one, taken)), None):
            taken.append(place)
            pen.rectangle((place.x1, place.y1, place.x2 - 1, place.y2 - 1), fill=colour)
            ink = "black" if ImageColor.getcolor(colour, "L") > 128 else "white"  # type: ignore[operator]
            x, middle = place.x1 + line, (place.y1 + place.y2) / 2
            for text, font in runs:
                pen.text((x, middle), text, ink, font, anchor="lm")
                x += pen.textlength(text, font)


def _line_width(image: Image.Image) -> int:
    """It grows with the image, but slowly past a screen's size, since objects do not."""
    side = max(image.size)
    return max(2, round(min(side / 400, math.sqrt(side) / 11)))


def _places_beside(box: Box, width: int, height: int, image: Image.Image) -> Iterator[Box]:
    """Where a caption could go and still touch its box, best first."""
    inside = range(math.floor(box.y1), max(math.ceil(box.y2) - height, int(box.y1) + 1), height)
    for top in (box.y1 - height, *inside[:4], box.y2 - height, box.y2):
        for left in (box.x1, box.x2 - width):
            x = max(0, min(round(left), image.width - width))
            y = max(0, min(round(top), image.height - height))
            yield Box(x, y, x + width, y + height)


def _overlaps(box: Box, others: Sequence[Box]) -> bool:
    return any(
        box.x1 < other.x2 and other.x1 < box.x2 and box.y1 < other.y2 and other.y1 < box.y2
        for other in others
    )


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
