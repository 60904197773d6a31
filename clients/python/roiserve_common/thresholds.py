"""Score thresholds by class, where "*" stands for the other classes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

OTHER_CLASSES = "*"
DEFAULT_MIN_SCORE = 0.5


def parse_min_scores(texts: Iterable[str]) -> dict[str, float]:
    """Reads thresholds such as "cat:0.3", and "0.5" for the other classes. Raises `ValueError`."""
    thresholds: dict[str, float] = {}
    for text in texts:
        label, _, number = text.rpartition(":")
        label = label or OTHER_CLASSES
        if label in thresholds:
            raise ValueError(f"it is given more than once for {label[:60]!r}")
        try:
            thresholds[label] = float(number)
        except ValueError:
            raise ValueError(f"{text[:60]!r} is neither a number nor LABEL:NUMBER") from None
    return thresholds


def split_min_scores(thresholds: Mapping[str, float]) -> tuple[float | None, dict[str, float]]:
    """The threshold of the other classes, if there is one, and those of the named classes."""
    by_class = dict(thresholds)
    return by_class.pop(OTHER_CLASSES, None), by_class
