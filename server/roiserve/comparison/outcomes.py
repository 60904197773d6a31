"""Decides, for each object in one image, whether two sides agree on it."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from roiserve.comparison.differences import Differences, gaps_between
from roiserve.comparison.matcher import Columns, Tolerance, pair_up
from roiserve.comparison.predictions import UNUSED, Answer
from roiserve_client import Detection

# A recording does not state its NMS threshold, but those in use are round numbers.
_NMS_THRESHOLDS = np.arange(0.3, 0.81, 0.05)
_WEAK_SCORE, _SHARE_FROM_PROPOSALS = 0.1, 0.25
_IOU_ROUNDING = 1e-3
_PEAK_ROUNDING = 0.01
_LOGIT_PER_SCORE = 10  # a keypoint's score may be a logit, whose range is wider


class Kind(StrEnum):
    MATCHED = "matched"
    CHANGED = "changed"
    """Both sides have the object, but further apart than the tolerance."""
    MISSING = "missing"
    EXTRA = "extra"
    NEAR_TIE = "near_tie"
    """It differs in a way that rounding could have decided."""
    AT_THRESHOLD = "at_threshold"
    """Rounding could have put it on either side of the lowest score, or of the cap on boxes."""


DIFFERENCES = (Kind.CHANGED, Kind.MISSING, Kind.EXTRA)


class Outcome(NamedTuple):
    """What became of one object. At least one side has it."""

    kind: Kind
    expected: Detection | None
    found: Detection | None
    gaps: Differences | None = None

    @property
    def label(self) -> str:
        return next(one.label for one in (self.expected, self.found) if one)


def outcomes_of(expected: Answer, found: Answer, tolerance: Tolerance) -> list[Outcome]:
    """An outcome for each object that either side has in the image."""
    a, b = ([one for one in side.detections if one.label != UNUSED] for side in (expected, found))
    pairing = pair_up(a, b, tolerance)
    outcomes = [_judge_extras(a[row], b[partner], tolerance) for row, partner in pairing.same]

    left_in_a = [a[row] for row in (*pairing.missing, *(row for row, _ in pairing.changed))]
    left_in_b = [b[row] for row in (*pairing.extra, *(row for _, row in pairing.changed))]
    tied_in_a = set(_near_ties(left_in_a, a, left_in_b, tolerance))
    tied_in_b = set(_near_ties(left_in_b, b, left_in_a, tolerance))
    cut_in_a, cut_in_b = _cut(expected, found, tolerance), _cut(found, expected, tolerance)

    def outcome(kind: Kind, first: Detection | None, second: Detection | None) -> Outcome:
        if (not first or first.score <= cut_in_a) and (not second or second.score <= cut_in_b):
            return Outcome(Kind.AT_THRESHOLD, first, second)
        gaps = gaps_between(first, second) if first and second else None
        is_tied = first in tied_in_a or second in tied_in_b
        return Outcome(Kind.NEAR_TIE if is_tied else kind, first, second, gaps)

    outcomes += [outcome(Kind.CHANGED, a[row], b[partner]) for row, partner in pairing.changed]
    outcomes += [outcome(Kind.MISSING, a[row], None) for row in pairing.missing]
    outcomes += [outcome(Kind.EXTRA, None, b[row]) for row in pairing.extra]
    return outcomes


def _cut(side: Answer, other: Answer, tolerance: Tolerance) -> float:
    """The score up to which `other` may lack one of `side`'s objects, by rounding alone.

    Limits that differ between the sides excuse nothing, since they change the answers.
    """
    cut = min(side.min_score, other.min_score)
    if len(side.detections) <= other.max_boxes == len(other.detections):
        cut = min(one.score for one in other.detections)
    return cut + tolerance.for_score(cut)


def _near_ties(
    unpaired: Sequence[Detection],
    own_side: Sequence[Detection],
    rivals: Sequence[Detection],
    tolerance: Tolerance,
) -> Iterator[Detection]:
    """The unpaired objects that the other side's NMS could have suppressed by a hair.

    `rivals` are the other side's unpaired objects.
    """
    unpaired_columns = Columns(unpaired)

    def tie_width(score: float) -> float:
        # A tie among the proposals gives an object another proposal, and so a slightly other score.
        # That cannot be told from a real change, so only weak objects get the benefit of the doubt.
        from_proposals = _SHARE_FROM_PROPOSALS * score if score < _WEAK_SCORE else 0.0
        return max(tolerance.for_score(score), from_proposals)

    def won_a_tie(rival: Detection) -> bool:
        is_tied = abs(unpaired_columns.scores - rival.score) <= tie_width(rival.score)
        return bool((unpaired_columns.overlaps(rival)[is_tied] >= _NMS_THRESHOLDS[0]).any())

    winners = Columns([rival for rival in rivals if won_a_tie(rival)])
    neighbours = Columns(own_side)
    for one in unpaired:
        is_no_weaker = winners.scores >= one.score - tie_width(one.score)
        lost_to_a_winner = (winners.overlaps(one)[is_no_weaker] >= _NMS_THRESHOLDS[0]).any()
        with_stronger = neighbours.overlaps(one)[neighbours.scores > one.score]
        is_at_nms_threshold = (abs(with_stronger[:, None] - _NMS_THRESHOLDS) <= _IOU_ROUNDING).any()
        if lost_to_a_winner or is_at_nms_threshold:
            yield one


def _judge_extras(expected: Detection, found: Detection, tolerance: Tolerance) -> Outcome:
    """The outcome of a pair whose boxes and scores agree."""
    gaps = gaps_between(expected, found)
    sides = np.subtract(expected.box[2:], expected.box[:2])
    faults_are_ties = []
    if gaps.mask and gaps.mask.pixels > 1 and gaps.mask.iou < tolerance.mask_iou:
        # torchvision truncates a box before it pastes the mask, which can move it by a pixel.
        faults_are_ties.append(gaps.mask.pixels <= sides.sum())
    if gaps.keypoints is not None:
        max_offsets = np.maximum(tolerance.keypoint_pixels, tolerance.share_of_side * sides)
        moved = gaps.keypoints[(gaps.keypoints[:, :2] > max_offsets).any(1)]
        faults_are_ties += (moved[:, 2] <= _PEAK_ROUNDING).tolist()  # two peaks of one height
        if (gaps.keypoints[:, 2] > max(_PEAK_ROUNDING, _LOGIT_PER_SCORE * tolerance.score)).any():
            faults_are_ties.append(False)
    kind = Kind.MATCHED
    if faults_are_ties:
        kind = Kind.NEAR_TIE if all(faults_are_ties) else Kind.CHANGED
    return Outcome(kind, expected, found, gaps)
