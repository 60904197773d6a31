"""Whether a GPU's answer for an image is the CPU's, as far as `fp16` lets one tell."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from roiserve.comparison.matcher import Tolerance, match_detections
from roiserve.core.instances import KEYPOINTS, Instances

MIN_SCORE = 1e-9
"""The threshold while autotuning. A model may know nothing in the samples, and score low."""
_BOXES_TO_COMPARE = 20
ROWS_WITH_EXTRAS = 10
"""The objects whose masks and keypoints are compared. A CPU is slow at those."""
_TOLERANCE = Tolerance(score=0, score_rtol=0.15, pixels=1, box_rtol=0.06)
_MAX_RELATIVE_ERROR_OF_EXTRAS = 0.1
# Rounding can decide a near tie either way, in NMS or between a heatmap's peaks.
_MIN_AGREEING_SHARE = 0.75


def find_mismatch(reference: Instances, found: Instances) -> str | None:
    """How the best objects of the two answers differ, in words, or None if they agree."""
    same = match_detections(reference, found, _TOLERANCE).same
    for side, instances in enumerate((reference, found)):
        paired_rows = {pair[side] for pair in same}
        is_clear_of_threshold = instances.scores[:_BOXES_TO_COMPARE] > 2 * MIN_SCORE
        best_rows = np.flatnonzero(is_clear_of_threshold).tolist()
        if mismatch := _check_match_rate("best boxes", [row in paired_rows for row in best_rows]):
            return mismatch

    with_extras = [pair for pair in same if max(pair) < ROWS_WITH_EXTRAS]
    if reference.extras and len(reference) and not with_extras:
        return f"none of its best {ROWS_WITH_EXTRAS} boxes is among the CPU's"
    rows, found_rows = np.array(with_extras, dtype=int).reshape(-1, 2).T
    for name, values in reference.extras.items():
        pair = values[rows], found.extras[name][found_rows]
        agrees = (
            _keypoints_agree(*pair, reference.boxes[rows])
            if name == KEYPOINTS
            else _values_agree(*pair)
        )
        if mismatch := _check_match_rate(name, agrees.ravel().tolist()):
            return mismatch
    return None


def _check_match_rate(what: str, agrees: Sequence[bool]) -> str | None:
    if sum(agrees) >= _MIN_AGREEING_SHARE * len(agrees):
        return None
    return f"only {sum(agrees) / len(agrees):.0%} of its {what} match the CPU's"


def _keypoints_agree(
    reference: NDArray[np.float32], found: NDArray[np.float32], boxes: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """For keypoints [M, J, 3] in boxes [M, 4], whether each is in its place: [M, J]."""
    sides = boxes[:, None, 2:] - boxes[:, None, :2]
    max_offsets = np.maximum(_TOLERANCE.pixels, _TOLERANCE.box_rtol * sides)
    return np.asarray((np.abs(found - reference)[..., :2] <= max_offsets).all(-1))


def _values_agree(reference: NDArray[np.float32], found: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Compares each object's values, and not masks made of them, since those may both be empty."""
    axes = tuple(range(1, reference.ndim))
    error, size = (
        np.sqrt(np.square(values).sum(axes)) for values in (found - reference, reference)
    )
    return np.asarray(error <= _MAX_RELATIVE_ERROR_OF_EXTRAS * size)
