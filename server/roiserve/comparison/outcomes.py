"""Decides, for each object in one image, whether two sides agree on it."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from roiserve.comparison.differences import Differences, measure_differences
from roiserve.comparison.matcher import DetectionArrays, Tolerance, match_detections
from roiserve.comparison.predictions import UNUSED, Predictions
from roiserve_client import Detection

# A recording does not state its NMS threshold, but those in use are round numbers.
_NMS_THRESHOLDS = np.arange(0.3, 0.81, 0.05)
_WEAK_SCORE, _PROPOSAL_TIE_RTOL = 0.1, 0.25
_IOU_ATOL = 1e-3
_KEYPOINT_SCORE_ATOL = 0.01
_KEYPOINT_TOLERANCE_FACTOR = 10  # a keypoint's score may be a logit, whose range is wider


class MatchStatus(StrEnum):
    """Whether the sides agree on an object."""

    MATCHED = "matched"
    CHANGED = "changed"
    """Both sides have the object, but further apart than the tolerance."""
    MISSING = "missing"
    EXTRA = "extra"
    NEAR_TIE = "near_tie"
    """It differs in a way that rounding could have decided."""
    AT_THRESHOLD = "at_threshold"
    """Rounding could have put it on either side of the lowest score, or of the cap on boxes."""


MISMATCHES = (MatchStatus.CHANGED, MatchStatus.MISSING, MatchStatus.EXTRA)


class Outcome(NamedTuple):
    """What became of one object. At least one side has it."""

    status: MatchStatus
    expected: Detection | None
    found: Detection | None
    differences: Differences | None = None

    @property
    def label(self) -> str:
        return next(det.label for det in (self.expected, self.found) if det)


def compare_predictions(
    expected: Predictions, found: Predictions, tolerance: Tolerance
) -> list[Outcome]:
    """An outcome for each object that either side has in the image."""
    a, b = ([det for det in side.detections if det.label != UNUSED] for side in (expected, found))
    matching = match_detections(a, b, tolerance)
    outcomes = [_compare_extras(a[row], b[partner], tolerance) for row, partner in matching.same]

    unmatched_in_a = [a[row] for row in (*matching.missing, *(row for row, _ in matching.changed))]
    unmatched_in_b = [b[row] for row in (*matching.extra, *(row for _, row in matching.changed))]
    tied_in_a = set(_near_ties(unmatched_in_a, a, unmatched_in_b, tolerance))
    tied_in_b = set(_near_ties(unmatched_in_b, b, unmatched_in_a, tolerance))
    cutoff_in_a, cutoff_in_b = (
        _cutoff_score(expected, found, tolerance),
        _cutoff_score(found, expected, tolerance),
    )

    def outcome(status: MatchStatus, first: Detection | None, second: Detection | None) -> Outcome:
        if (not first or first.score <= cutoff_in_a) and (
            not second or second.score <= cutoff_in_b
        ):
            return Outcome(MatchStatus.AT_THRESHOLD, first, second)
        differences = measure_differences(first, second) if first and second else None
        is_tied = first in tied_in_a or second in tied_in_b
        return Outcome(MatchStatus.NEAR_TIE if is_tied else status, first, second, differences)

    outcomes += [
        outcome(MatchStatus.CHANGED, a[row], b[partner]) for row, partner in matching.changed
    ]
    outcomes += [outcome(MatchStatus.MISSING, a[row], None) for row in matching.missing]
    outcomes += [outcome(MatchStatus.EXTRA, None, b[row]) for row in matching.extra]
    return outcomes


def _cutoff_score(side: Predictions, other: Predictions, tolerance: Tolerance) -> float:
    """The score up to which `other` may lack one of `side`'s objects, by rounding alone.

    Limits that differ between the sides excuse nothing, since they change the answers.
    """
    cutoff = min(side.min_score, other.min_score)
    if len(side.detections) <= other.max_boxes == len(other.detections):
        cutoff = min(det.score for det in other.detections)
    return cutoff + tolerance.for_score(cutoff)


def _near_ties(
    unmatched: Sequence[Detection],
    own_side: Sequence[Detection],
    rivals: Sequence[Detection],
    tolerance: Tolerance,
) -> Iterator[Detection]:
    """The unmatched objects that the other side's NMS could have suppressed by a hair.

    `rivals` are the other side's unmatched objects.
    """
    unmatched_arrays = DetectionArrays(unmatched)

    def tie_width(score: float) -> float:
        # A tie among the proposals gives an object another proposal, and so a slightly other score.
        # That cannot be told from a real change, so only weak objects get the benefit of the doubt.
        from_proposals = _PROPOSAL_TIE_RTOL * score if score < _WEAK_SCORE else 0.0
        return max(tolerance.for_score(score), from_proposals)

    def won_a_tie(rival: Detection) -> bool:
        is_tied = abs(unmatched_arrays.scores - rival.score) <= tie_width(rival.score)
        return bool((unmatched_arrays.ious(rival)[is_tied] >= _NMS_THRESHOLDS[0]).any())

    winners = DetectionArrays([rival for rival in rivals if won_a_tie(rival)])
    neighbours = DetectionArrays(own_side)
    for det in unmatched:
        is_no_weaker = winners.scores >= det.score - tie_width(det.score)
        lost_to_a_winner = (winners.ious(det)[is_no_weaker] >= _NMS_THRESHOLDS[0]).any()
        with_stronger = neighbours.ious(det)[neighbours.scores > det.score]
        is_at_nms_threshold = (abs(with_stronger[:, None] - _NMS_THRESHOLDS) <= _IOU_ATOL).any()
        if lost_to_a_winner or is_at_nms_threshold:
            yield det


def _compare_extras(expected: Detection, found: Detection, tolerance: Tolerance) -> Outcome:
    """The outcome of a pair whose boxes and scores agree."""
    differences = measure_differences(expected, found)
    sides = np.subtract(expected.box[2:], expected.box[:2])
    changes_are_ties = []
    if (
        differences.mask
        and differences.mask.pixels > 1
        and differences.mask.iou < tolerance.mask_iou
    ):
        # torchvision truncates a box before it pastes the mask, which can move it by a pixel.
        changes_are_ties.append(differences.mask.pixels <= sides.sum())
    if differences.keypoints is not None:
        max_offsets = np.maximum(tolerance.keypoint_pixels, tolerance.box_rtol * sides)
        moved = differences.keypoints[(differences.keypoints[:, :2] > max_offsets).any(1)]
        changes_are_ties += (
            moved[:, 2] <= _KEYPOINT_SCORE_ATOL
        ).tolist()  # two peaks of one height
        if (
            differences.keypoints[:, 2]
            > max(_KEYPOINT_SCORE_ATOL, _KEYPOINT_TOLERANCE_FACTOR * tolerance.score)
        ).any():
            changes_are_ties.append(False)
    status = MatchStatus.MATCHED
    if changes_are_ties:
        status = MatchStatus.NEAR_TIE if all(changes_are_ties) else MatchStatus.CHANGED
    return Outcome(status, expected, found, differences)
