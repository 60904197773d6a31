"""COCO's average precision, in a form that is quick to compute again on resampled photos."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
Floats = NDArray[np.float64]


class Matches(NamedTuple):
    """D detections, at each of the T thresholds of similarity."""

    labels: NDArray[np.str_]
    """[D]"""
    scores: Floats
    """[D]"""
    samples: NDArray[np.intp]
    """[D]: the place of the sample that each is from."""
    is_hit: NDArray[np.bool_]
    """[T, D]"""
    is_false: NDArray[np.bool_]
    """[T, D]. A detection in an ignored region is neither."""

    @classmethod
    def concatenate(cls, parts: Sequence["Matches"]) -> "Matches":
        return cls(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))

    def ranked(self, label: str) -> "Matches":
        """Those of one class, best first."""
        rows = np.flatnonzero(self.labels == label)
        rows = rows[np.argsort(-self.scores[rows], kind="stable")]
        return Matches(*(field[..., rows] for field in self))  # type: ignore[arg-type]


def match_greedily(
    similarity: Floats, ignored_share: Floats
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Gives `is_hit` and `is_false` for one image's detections, which must be best first.

    `similarity` [D, objects] is zero between classes. `ignored_share` [D] is how much of each
    detection lies in a region where nothing counts.
    """
    is_hit = np.zeros((len(_THRESHOLDS), len(similarity)), dtype=bool)
    is_free = np.ones((len(_THRESHOLDS), similarity.shape[1]), dtype=bool)
    for row in np.flatnonzero((similarity >= _THRESHOLDS[0]).any(1)):
        to_free_objects = np.where(is_free, similarity[row], 0)
        hits = is_hit[:, row] = to_free_objects.max(1) >= _THRESHOLDS
        is_free[hits, to_free_objects.argmax(1)[hits]] = False
    return is_hit, ~is_hit & (ignored_share < _THRESHOLDS[:, None])


def average_precisions(ranked: Matches, objects: Floats, weights: Floats) -> Floats:
    """One class's AP, from 0 to 100, under each of R weightings of the S samples: [R].

    `objects` [S] counts the class's objects, and `weights` [R, S] how often each sample is drawn.
    """
    drawn = weights[:, None, ranked.samples]
    hits, false = (np.cumsum(drawn * flags, axis=2) for flags in (ranked.is_hit, ranked.is_false))
    precision = hits / np.maximum(hits + false, 1)
    best_from_here = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
    recall = hits / np.maximum(weights @ objects, 1)[:, None, None]
    recalls_reached = np.diff(np.searchsorted(_RECALLS, recall, side="right"), axis=2, prepend=0)
    by_threshold = (best_from_here * recalls_reached).sum(2) / len(_RECALLS)
    return np.asarray(100 * by_threshold.mean(1))
