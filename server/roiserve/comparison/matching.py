"""Pairs up the objects that two sides found in one image."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roiserve.core.boxes import iou
from roiserve.core.instances import Detection

_MIN_IOU_OF_ONE_OBJECT = 0.5


class Tolerance(NamedTuple):
    """How far apart two answers for one object may be. The defaults allow for float32's rounding.

    Where there is both an amount and a share, the larger counts.
    """

    score: float = 1e-3
    share_of_score: float = 0.0
    pixels: float = 0.5
    """For each edge of the box."""
    share_of_side: float = 0.0


class Pairing(NamedTuple):
    """The rows of two lists of detections. Each row is in exactly one of the four fields."""

    same: list[tuple[int, int]]
    """An expected row and a found one, which are within the tolerance."""
    changed: list[tuple[int, int]]
    """Pairs that have one label and overlap, but whose scores or boxes are further apart."""
    missing: list[int]
    """The expected rows that have no partner."""
    extra: list[int]
    """The found rows that have none."""


def pair_up(
    expected: Sequence[Detection], found: Sequence[Detection], tolerance: Tolerance
) -> Pairing:
    """Gives each expected object the closest found one that is still free, best score first."""
    labels = np.array([one.label for one in found], dtype=object)
    scores = np.array([one.score for one in found])
    boxes = np.array([one.box for one in found], dtype=float).reshape(-1, 4)
    is_free = np.ones(len(found), dtype=bool)

    def distances_within_tolerance(one: Detection, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        x1, y1, x2, y2 = one.box
        sides = np.array([x2 - x1, y2 - y1] * 2)
        max_offsets = np.maximum(tolerance.pixels, tolerance.share_of_side * sides)
        max_gap = max(tolerance.score, tolerance.share_of_score * one.score)
        offsets, gaps = np.abs(boxes[rows] - one.box), np.abs(scores[rows] - one.score)
        is_within = (offsets <= max_offsets).all(1) & (gaps <= max_gap)
        return np.where(is_within, offsets.max(1) + gaps, np.inf)

    def distances_by_overlap(one: Detection, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        overlaps = iou(np.array(one.box), boxes[rows])
        return np.where(overlaps >= _MIN_IOU_OF_ONE_OBJECT, 1 - overlaps, np.inf)

    def take_closest(
        waiting: Sequence[int],
        distances_of: Callable[[Detection, NDArray[np.intp]], NDArray[np.float64]],
    ) -> tuple[list[tuple[int, int]], list[int]]:
        pairs, alone = [], []
        for row in waiting:
            candidates = np.flatnonzero(is_free & (labels == expected[row].label))
            distances = distances_of(expected[row], candidates)
            if np.isfinite(distances).any():
                partner = int(candidates[distances.argmin()])
                is_free[partner] = False
                pairs.append((row, partner))
            else:
                alone.append(row)
        return pairs, alone

    best_first = sorted(range(len(expected)), key=lambda row: -expected[row].score)
    same, others = take_closest(best_first, distances_within_tolerance)
    changed, missing = take_closest(others, distances_by_overlap)
    return Pairing(same, changed, missing, np.flatnonzero(is_free).tolist())
