"""Draws the photos on which a model makes the most mistakes, with labels beside predictions."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from roiserve.core.errors import DataError
from roiserve.core.instances import Detection
from roiserve.images.decoding import decode_whole
from roiserve.training.datasets import LabelledPhoto
from roiserve.training.voc_rule import Verdict, judge
from roiserve_client import Box
from roiserve_client.embedding import Outlined, draw_boxes

_log = logging.getLogger(__name__)
_MAX_PHOTOS = 20
_MIN_SIDE, _MAX_SIDE = 640, 2400
_TITLE_HEIGHT, _GAP = 32, 8
_RIGHT, _WRONG, _IGNORED = "#2ecc71", "#ff3b30", "#b0b0b0"
_MARK = b"Drawn by roiserve eval"
_NAMES = "[0-9][0-9]-*.jpg"


class _Review(NamedTuple):
    photo: LabelledPhoto
    verdicts: list[Verdict]
    missed: set[int]
    """The objects that no detection found."""

    @property
    def false_positives(self) -> int:
        return sum(verdict.match is None for verdict in self.verdicts)

    @property
    def mistakes(self) -> int:
        return len(self.missed) + self.false_positives


def prepare_folder(folder: Path) -> None:
    """Makes the folder, and checks that only an earlier run's drawings would be replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob(_NAMES):
        with path.open("rb") as file:
            if _MARK not in file.read(256):
                raise DataError(f"--draw could overwrite {path}; name another folder")


def draw_worst(
    photos: Sequence[LabelledPhoto],
    answers: Sequence[Sequence[Detection]],
    thresholds: Mapping[str, float],
    folder: Path,
) -> None:
    """Writes the worst first, in place of an earlier run's. `thresholds` has every class's."""
    reviews = [
        _review(photo, [one for one in answer if one.score >= thresholds[one.label]])
        for photo, answer in zip(photos, answers, strict=True)
    ]
    flawed = [review for review in reviews if review.mistakes]
    worst = sorted(flawed, key=lambda review: -review.mistakes)[:_MAX_PHOTOS]
    prepare_folder(folder)
    for earlier in folder.glob(_NAMES):
        earlier.unlink()
    for rank, review in enumerate(worst, 1):
        path = folder / f"{rank:02}-{review.photo.path.stem[:60]}.jpg"
        _side_by_side(review).save(path, quality=90, comment=_MARK)
    _log.info("Drew %d of the %d photos with mistakes in %s", len(worst), len(flawed), folder)


def _review(photo: LabelledPhoto, kept: list[Detection]) -> _Review:
    verdicts = list(judge(photo, kept))
    counted = set(np.flatnonzero(~(photo.difficult | photo.crowd)).tolist())
    return _Review(photo, verdicts, counted - {verdict.match for verdict in verdicts})


def _side_by_side(review: _Review) -> Image.Image:
    photo = review.photo
    colours = np.where(photo.difficult | photo.crowd, _IGNORED, _RIGHT)
    colours[list(review.missed)] = _WRONG
    longest = max(photo.size)
    scale = min(max(longest, _MIN_SIDE), _MAX_SIDE) / longest

    def outlined(corners: Sequence[float], caption: str, colour: str) -> Outlined:
        return Outlined(Box(*(corner * scale for corner in corners)), caption, colour)

    labels = list(map(outlined, photo.boxes.tolist(), photo.labels, colours.tolist()))
    predictions = [
        outlined(found.box, f"{found.label} {found.score:.2f}", _WRONG if match is None else _RIGHT)
        for found, match in review.verdicts
    ]
    width, height = (max(1, round(side * scale)) for side in photo.size[::-1])
    picture = decode_whole(photo.path.read_bytes()).resize((width, height))
    page = Image.new("RGB", (2 * width + _GAP, _TITLE_HEIGHT + height), "white")
    panels = {
        f"Labels: {len(review.missed)} missed": labels,
        f"Predictions: {review.false_positives} false": predictions,
    }
    for left, (title, boxes) in zip((0, width + _GAP), panels.items(), strict=True):
        draw_boxes(panel := picture.copy(), sorted(boxes, key=lambda one: one.colour != _WRONG))
        page.paste(panel, (left, _TITLE_HEIGHT))
        ImageDraw.Draw(page).text((left + _GAP, 4), title, "black", ImageFont.load_default(20))
    return page
