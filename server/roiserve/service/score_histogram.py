"""The histogram of the scores that each model returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

_EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass
class _Series:
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(len(_EDGES) + 1, np.int64))
    total: float = 0.0


class ScoreHistogram(Collector):
    """Counts a result's scores in one step, where `Histogram` would take a step for each."""

    def __init__(self) -> None:
        self._edges = np.array(_EDGES, np.float32)
        self._by_model: dict[str, _Series] = {}

    def watch(self, model: str) -> None:
        self._by_model.setdefault(model, _Series())

    def forget(self, model: str) -> None:
        self._by_model.pop(model, None)

    def observe(self, model: str, scores: NDArray[np.float32]) -> None:
        if len(scores) and (series := self._by_model.get(model)):
            np.add.at(series.counts, self._edges.searchsorted(scores), 1)
            series.total += sum(scores.tolist())

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(
            "roiserve_detection_score", "The scores of the boxes returned.", labels=["model"]
        )
        bounds = [*map(str, _EDGES), "+Inf"]
        for model, series in self._by_model.copy().items():  # this runs on another thread
            buckets = zip(bounds, accumulate(series.counts.tolist()), strict=True)
            family.add_metric([model], list(buckets), series.total)
        yield family
