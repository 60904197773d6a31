"""What a score threshold does to one class's precision and recall, by VOC's matching."""

from typing import NamedTuple

import numpy as np

from roiserve.training.voc_eval import ClassMatches


class OperatingPoint(NamedTuple):
    """The outcome, in percent, of keeping the boxes that score at least `threshold`."""

    threshold: float
    precision: float | None
    """None if no box is kept."""
    recall: float
    f1: float


def operating_point(matches: ClassMatches, threshold: float) -> OperatingPoint:
    scores, hits_so_far = matches.ranked()
    kept = int((scores >= threshold).sum())
    hits = int(hits_so_far[kept - 1]) if kept else 0
    precision = 100 * hits / kept if kept else None
    return OperatingPoint(
        threshold, precision, 100 * hits / matches.objects, 200 * hits / (kept + matches.objects)
    )


def best_f1_point(matches: ClassMatches, lowest: float) -> OperatingPoint | None:
    """The best threshold from `lowest` up, or None if the model finds none of the objects."""
    scores, hits = matches.ranked()
    if not hits.any():
        return None
    f1 = hits / (np.arange(1, len(hits) + 1) + matches.objects)
    next_scores = np.append(scores[1:], min(lowest, scores[-1]))
    f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold can part equal scores
    last_kept = int(f1.argmax())
    return operating_point(
        matches, _round_within(float(next_scores[last_kept]), float(scores[last_kept]))
    )


def _round_within(above: float, at_most: float) -> float:
    """A number near the middle of a range, with as few decimals as will do."""
    middles = (round((above + at_most) / 2, decimals) for decimals in range(2, 8))
    return next((middle for middle in middles if above < middle <= at_most), at_most)
