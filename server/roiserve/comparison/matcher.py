"""Greedy matching of the objects that two sides found in one image."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roiserve.core import instances
from roiserve_client import Detection
from roiserve_common.boxes import iou

DetectionLike = instances.Detection | Detection
"""The server's or the client's. Only its label, score and box are read."""
_MIN_MATCH_IOU = 0.5


class Tolerance(NamedTuple):
    """How far apart two answers for one object may be. The defaults allow for float32's rounding.

    Where there is both an amount and a share, the larger counts.
    """

    score: float = 1e-3
    score_rtol: float = 0.0
    pixels: float = 0.5
    """For each edge of the box."""
    box_rtol: float = 0.0
    """For the box's edges and its keypoints."""
    keypoint_pixels: float = 1.0
    mask_iou: float = 0.99
    max_mismatch_rate: float = 0.0
    """How many of the objects may differ by more than all this."""

    def for_score(self, score: float) -> float:
        return max(self.score, self.score_rtol * score)


class DetectionArrays:
    """N detections as arrays."""

    def __init__(self, detections: Sequence[DetectionLike]) -> None:
        self.labels = np.array([det.label for det in detections], dtype=object)
        self.scores = np.array([det.score for det in detections], dtype=float)
        self.boxes = np.array([det.box for det in detections], dtype=float).reshape(-1, 4)

    def ious(self, det: DetectionLike) -> NDArray[np.float64]:
        """[N]: each one's IoU with `det`, or 0 if it is of another class."""
        return np.where(self.labels == det.label, iou(np.array(det.box), self.boxes), 0.0)


class Matching(NamedTuple):
    """The rows of two lists of detections. Each row is in exactly one of the four fields."""

    same: list[tuple[int, int]]
    """An expected row and a found one, which are within the tolerance."""
    changed: list[tuple[int, int]]
    """Pairs that have one label and overlap, but whose scores or boxes are further apart."""
    missing: list[int]
    """The expected rows that have no partner."""
    extra: list[int]
    """The found rows that have none."""


def match_detections(
    expected: Sequence[DetectionLike], found: Sequence[DetectionLike], tolerance: Tolerance
) -> Matching:
    """Gives each expected object the closest found one that is still free, best score first."""
    arrays = DetectionArrays(found)
    labels, scores, boxes = arrays.labels, arrays.scores, arrays.boxes
    is_free = np.ones(len(found), dtype=bool)

    def distances_within_tolerance(
        det: DetectionLike, rows: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        x1, y1, x2, y2 = det.box
        sides = np.array([x2 - x1, y2 - y1] * 2)
        max_offsets = np.maximum(tolerance.pixels, tolerance.box_rtol * sides)
        offsets = np.abs(boxes[rows] - det.box)
        score_differences = np.abs(scores[rows] - det.score)
        is_within = (offsets <= max_offsets).all(1)
        is_within &= score_differences <= tolerance.for_score(det.score)
        return np.where(is_within, offsets.max(1) + score_differences, np.inf)

    def iou_distances(det: DetectionLike, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        ious = iou(np.array(det.box), boxes[rows])
        return np.where(ious >= _MIN_MATCH_IOU, 1 - ious, np.inf)

    def take_closest(
        expected_rows: Sequence[int],
        measure: Callable[[DetectionLike, NDArray[np.intp]], NDArray[np.float64]],
    ) -> tuple[list[tuple[int, int]], list[int]]:
        pairs, unmatched = [], []
        for row in expected_rows:
            candidates = np.flatnonzero(is_free & (labels == expected[row].label))
            distances = measure(expected[row], candidates)
            if np.isfinite(distances).any():
                partner = int(candidates[distances.argmin()])
                is_free[partner] = False
                pairs.append((row, partner))
            else:
                unmatched.append(row)
        return pairs, unmatched

    best_first = sorted(range(len(expected)), key=lambda row: -expected[row].score)
    same, others = take_closest(best_first, distances_within_tolerance)
    changed, missing = take_closest(others, iou_distances)
    return Matching(same, changed, missing, np.flatnonzero(is_free).tolist())
