"""Draws boxes with captions on an image."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw

from roiserve_common.fonts import font_runs
from roiserve_common.geometry import Box
from roiserve_common.terminal import printable

_MAX_CAPTIONS = 500


class CaptionedBox(NamedTuple):
    """A box to draw."""

    box: Box
    caption: str
    colour: str


def draw_boxes(image: Image.Image, boxes: Sequence[CaptionedBox]) -> None:
    """Draws in place. Earlier captions get the best places, and one with no room is left out."""
    pen, line = ImageDraw.Draw(image), line_width(image)
    for box, _, colour in reversed(boxes):
        pen.rectangle(box, outline=colour, width=line)
    taken: list[Box] = []
    for box, caption, colour in boxes[:_MAX_CAPTIONS]:
        runs = font_runs(printable(caption), 6 * line + 1)
        length = sum(pen.textlength(text, font) for text, font in runs)
        width, height = math.ceil(length) + 2 * line, 8 * line + 1
        positions = _caption_positions(box, width, height, image)
        if position := next(
            (candidate for candidate in positions if not _overlaps(candidate, taken)), None
        ):
            taken.append(position)
            pen.rectangle((position.x1, position.y1, position.x2 - 1, position.y2 - 1), fill=colour)
            ink = "black" if ImageColor.getcolor(colour, "L") > 128 else "white"  # type: ignore[operator]
            x, middle = position.x1 + line, (position.y1 + position.y2) / 2
            for text, font in runs:
                pen.text((x, middle), text, ink, font, anchor="lm")
                x += pen.textlength(text, font)


def line_width(image: Image.Image) -> int:
    """It grows with the image, but slowly past a screen's size, since objects do not."""
    side = max(image.size)
    return max(2, round(min(side / 400, math.sqrt(side) / 11)))


def _caption_positions(box: Box, width: int, height: int, image: Image.Image) -> Iterator[Box]:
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
