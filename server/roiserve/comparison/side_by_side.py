"""Draws images twice over, with one side's boxes on each copy."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from roiserve.core.errors import DataError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodeOptions
from roiserve.images.decoder import decode_full_size
from roiserve_client import Box
from roiserve_common.drawing import CaptionedBox, draw_boxes

RIGHT, WRONG, IGNORED = "#2ecc71", "#ff3b30", "#b0b0b0"
_MIN_SIDE, _MAX_SIDE = 640, 2400
_TITLE_HEIGHT, _GAP = 32, 8
_JPEG_COMMENT = b"Drawn by roiserve"
_FILE_PATTERN = "[0-9][0-9]-*.jpg"


class SideBySide(NamedTuple):
    image: Path
    panels: Mapping[str, Sequence[CaptionedBox]]
    """The boxes on the left and on the right, by title, in pixels of the upright image."""
    decode_options: DecodeOptions = DEFAULT_DECODE_OPTIONS


def prepare_folder(folder: Path) -> None:
    """Makes the folder, and checks that only an earlier run's drawings would be replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob(_FILE_PATTERN):
        with path.open("rb") as file:
            if _JPEG_COMMENT not in file.read(256):
                raise DataError(f"--draw could overwrite {path}; name another folder")


def save_ranked(figures: Iterable[SideBySide], folder: Path) -> None:
    """Writes the figures under their ranks, in place of an earlier run's."""
    prepare_folder(folder)
    for earlier in folder.glob(_FILE_PATTERN):
        earlier.unlink()
    for rank, figure in enumerate(figures, 1):
        path = folder / f"{rank:02}-{figure.image.stem[:60]}.jpg"
        _draw(figure).save(path, quality=90, comment=_JPEG_COMMENT)


def _draw(figure: SideBySide) -> Image.Image:
    image = decode_full_size(figure.image.read_bytes(), figure.decode_options)
    longest = max(image.size)
    scale = min(max(longest, _MIN_SIDE), _MAX_SIDE) / longest
    width, height = (max(1, round(side * scale)) for side in image.size)
    image = image.resize((width, height))
    page = Image.new("RGB", (2 * width + _GAP, _TITLE_HEIGHT + height), "white")
    for left, (title, boxes) in zip((0, width + _GAP), figure.panels.items(), strict=True):
        scaled = [item._replace(box=Box(*(edge * scale for edge in item.box))) for item in boxes]
        wrong_first = sorted(scaled, key=lambda item: item.colour != WRONG)
        draw_boxes(panel := image.copy(), wrong_first)
        page.paste(panel, (left, _TITLE_HEIGHT))
        ImageDraw.Draw(page).text((left + _GAP, 4), title, "black", ImageFont.load_default(20))
    return page
