"""Prometheus metrics. Each server has its own registry, so several can share a process."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

# From a stage on a GPU to a full queue on a CPU.
_SECONDS = (
    *(0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15),
    *(0.25, 0.4, 0.6, 1, 1.5, 2.5, 4, 6, 10, 15, 25, 40, 60),
)
_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class Metrics:
    def __init__(self, count_admitted: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.request_duration = Histogram(
            "roiserve_request_duration_seconds",
            "Time from a request's arrival to its reply, for those that succeed.",
            ["model"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.stage_duration = Histogram(
            "roiserve_stage_duration_seconds",
            "Time that a request spends in each stage.",
            ["model", "stage"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.batch_size = Histogram(
            "roiserve_batch_size",
            "Images in each batch.",
            ["model"],
            buckets=_BATCH_SIZES,
            registry=self.registry,
        )
        self.requests = Counter(
            "roiserve_requests",
            "Finished requests, by status code.",
            ["model", "code"],
            registry=self.registry,
        )
        Gauge(
            "roiserve_requests_in_flight",
            "Requests that are admitted and not yet answered.",
            registry=self.registry,
        ).set_function(count_admitted)


class ModelMetrics:
    """The series of one model."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self.request_duration = metrics.request_duration.labels(model)
        self.batch_size = metrics.batch_size.labels(model)
        self._stage_duration = metrics.stage_duration
        self._model = model

    def time_stage(self, stage: str) -> AbstractContextManager[object]:
        return self._stage_duration.labels(self._model, stage).time()

    def observe_stages(self, **seconds: float) -> None:
        for stage, duration in seconds.items():
            self._stage_duration.labels(self._model, stage).observe(duration)
