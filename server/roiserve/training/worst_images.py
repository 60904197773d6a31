"""Draws the images on which a model makes the most mistakes, with labels beside predictions."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from roiserve.comparison.side_by_side import IGNORED, RIGHT, WRONG, SideBySide, save_ranked
from roiserve.core.instances import Detection
from roiserve.training.datasets import LabelledImage
from roiserve.training.voc_eval import Match, match_detections
from roiserve_client import Box
from roiserve_common.drawing import CaptionedBox

_log = logging.getLogger(__name__)
_MAX_IMAGES = 20


class _ImageErrors(NamedTuple):
    image: LabelledImage
    matches: list[Match]
    missed: set[int]
    """The objects that no detection found."""

    @property
    def false_positives(self) -> int:
        return sum(match.object_index is None for match in self.matches)

    @property
    def total(self) -> int:
        return len(self.missed) + self.false_positives


def draw_worst_images(
    images: Sequence[LabelledImage],
    answers: Sequence[Sequence[Detection]],
    thresholds: Mapping[str, float],
    folder: Path,
) -> None:
    """Writes the worst first, in place of an earlier run's. `thresholds` has every class's."""
    all_errors = map(partial(_find_errors, thresholds), images, answers)
    flawed = [errors for errors in all_errors if errors.total]
    worst = sorted(flawed, key=lambda errors: -errors.total)[:_MAX_IMAGES]
    save_ranked(map(_side_by_side, worst), folder)
    _log.info("Drew %d of the %d photos with mistakes in %s", len(worst), len(flawed), folder)


def _find_errors(
    thresholds: Mapping[str, float], image: LabelledImage, answer: Sequence[Detection]
) -> _ImageErrors:
    kept = [detection for detection in answer if detection.score >= thresholds[detection.label]]
    matches = list(match_detections(image, kept))
    counted = set(np.flatnonzero(~image.ignored).tolist())
    return _ImageErrors(image, matches, counted - {match.object_index for match in matches})


def _side_by_side(errors: _ImageErrors) -> SideBySide:
    image = errors.image
    colours = np.where(image.ignored, IGNORED, RIGHT)
    colours[list(errors.missed)] = WRONG
    boxes = map(Box._make, image.boxes.tolist())
    labels = list(map(CaptionedBox, boxes, image.labels, colours.tolist()))
    predictions = []
    for detection, object_index in errors.matches:
        caption = f"{detection.label} {detection.score:.2f}"
        colour = WRONG if object_index is None else RIGHT
        predictions.append(CaptionedBox(Box(*detection.box), caption, colour))
    panels = {
        f"Labels: {len(errors.missed)} missed": labels,
        f"Predictions: {errors.false_positives} false": predictions,
    }
    return SideBySide(image.path, panels, image.decode_options)
