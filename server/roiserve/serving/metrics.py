"""Prometheus metrics. Each server has its own registry, so several can share a process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from roiserve.serving.admission import Admission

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
        self.split_batches = Counter(
            "roiserve_split_batches",
            "Batches that failed, as for want of memory, and were tried again in halves.",
            ["model"],
            registry=self.registry,
        )
        self.reloads = Counter(
            "roiserve_reloads",
            "Attempts to load a changed model, by outcome: loaded or failed.",
            ["model", "outcome"],
            registry=self.registry,
        )
        self.model_info = Gauge(
            "roiserve_model_info",
            "1 for the weights that each model serves.",
            ["model", "digest"],
            registry=self.registry,
        )
        self.admitted_bytes = Gauge(
            "roiserve_admitted_bytes",
            "What admitted requests hold or may come to hold, decoded pixels included.",
            ["model"],
            registry=self.registry,
        )
        Gauge(
            "roiserve_requests_in_flight",
            "Requests that are admitted and not yet answered.",
            registry=self.registry,
        ).set_function(count_admitted)


class ModelMetrics:
    """The series of one model."""

    def __init__(self, metrics: Metrics, model: str, admission: Admission) -> None:
        self.request_duration = metrics.request_duration.labels(model)
        self.batch_size = metrics.batch_size.labels(model)
        self.split_batches = metrics.split_batches.labels(model)
        self.reloads = {name: metrics.reloads.labels(model, name) for name in ("loaded", "failed")}
        metrics.admitted_bytes.labels(model).set_function(lambda: admission.bytes)
        self._stage = cache(partial(metrics.stage_duration.labels, model))
        self._info, self._model, self._digest = metrics.model_info, model, ""

    def serves(self, digest: str) -> None:
        self._info.labels(self._model, digest).set(1)
        if self._digest not in ("", digest):
            self._info.remove(self._model, self._digest)
        self._digest = digest

    def time_stage(self, stage: str) -> AbstractContextManager[object]:
        return self._stage(stage).time()

    def observe_stages(self, **seconds: float) -> None:
        for stage, duration in seconds.items():
            self._stage(stage).observe(duration)
