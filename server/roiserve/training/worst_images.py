"""Draws the images on which a model makes the most mistakes, with labels beside predictions."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from roiserve.comparison.side_by_side import IGNORED, RIGHT, WRONG, SideBySide, save_ranked
from roiserve.core.instances import Detection
from roiserve.training.datasets import LabelledImage
from roiserve.training.voc_eval import Verdict, judge
from roiserve_client import Box
from roiserve_common.drawing import CaptionedBox

_log = logging.getLogger(__name__)
_MAX_IMAGES = 20


class _Review(NamedTuple):
    image: LabelledImage
    verdicts: list[Verdict]
    missed: set[int]
    """The objects that no detection found."""

    @property
    def false_positives(self) -> int:
        return sum(verdict.match is None for verdict in self.verdicts)

    @property
    def mistakes(self) -> int:
        return len(self.missed) + self.false_positives


def draw_worst_images(
    images: Sequence[LabelledImage],
    answers: Sequence[Sequence[Detection]],
    thresholds: Mapping[str, float],
    folder: Path,
) -> None:
    """Writes the worst first, in place of an earlier run's. `thresholds` has every class's."""
    reviews = [
        _review(image, [one for one in answer if one.score >= thresholds[one.label]])
        for image, answer in zip(images, answers, strict=True)
    ]
    flawed = [review for review in reviews if review.mistakes]
    worst = sorted(flawed, key=lambda review: -review.mistakes)[:_MAX_IMAGES]
    save_ranked(map(_sheet, worst), folder)
    _log.info("Drew %d of the %d photos with mistakes in %s", len(worst), len(flawed), folder)


def _review(image: LabelledImage, kept: list[Detection]) -> _Review:
    verdicts = list(judge(image, kept))
    counted = set(np.flatnonzero(~(image.difficult | image.crowd)).tolist())
    return _Review(image, verdicts, counted - {verdict.match for verdict in verdicts})


def _sheet(review: _Review) -> SideBySide:
    image = review.image
    colours = np.where(image.difficult | image.crowd, IGNORED, RIGHT)
    colours[list(review.missed)] = WRONG
    boxes = map(Box._make, image.boxes.tolist())
    labels = list(map(CaptionedBox, boxes, image.labels, colours.tolist()))
    predictions = [
        CaptionedBox(
            Box(*one.box), f"{one.label} {one.score:.2f}", WRONG if match is None else RIGHT
        )
        for one, match in review.verdicts
    ]
    panels = {
        f"Labels: {len(review.missed)} missed": labels,
        f"Predictions: {review.false_positives} false": predictions,
    }
    return SideBySide(image.path, panels, image.decode_options)
