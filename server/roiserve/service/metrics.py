"""The Prometheus metrics of requests."""

import time
from collections import Counter as Tally
from collections.abc import Callable
from functools import cache
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
)

from roiserve.core.errors import Code, Refusal, UploadError
from roiserve.core.requests import Call
from roiserve.core.results import Failure, Result
from roiserve.service.score_histogram import ScoreHistogram
from roiserve_common.terminal import printable

# From a stage on a GPU to a full queue on a CPU.
_SECONDS = (
    *(0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15),
    *(0.25, 0.4, 0.6, 1, 1.5, 2, 3, 4, 6, 10, 15, 25, 40, 60, 120),
)


class ServiceMetrics:
    """The service's metric families."""

    def __init__(
        self,
        registry: CollectorRegistry,
        in_flight: Callable[[], int],
        upload_bytes: Callable[[], int],
    ) -> None:
        ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "roiserve", "registry": registry}
        model = ["model"]
        request_duration = Histogram(
            "request_duration_seconds",
            "Time from a request's arrival to its reply, for those that succeed.",
            model,
            buckets=_SECONDS,
            **common,
        )
        stage_duration = Histogram(
            "stage_duration_seconds",
            "Time that a request spends in each stage.",
            [*model, "stage"],
            buckets=_SECONDS,
            **common,
        )
        requests = Counter("requests", "Finished images.", [*model, "code"], **common)
        refusals = Counter("refusals", "Images turned away.", [*model, "reason"], **common)
        detections = Counter("detections", "Boxes returned.", [*model, "label"], **common)
        # Each of these gives one series. They are cached, since `labels` is slow.
        self._request_duration = cache(request_duration.labels)
        self._stage_duration = cache(stage_duration.labels)
        self._requests = cache(requests.labels)
        self._refusals = cache(refusals.labels)
        self._detections = cache(lambda model, label: detections.labels(model, printable(label)))

        self._scores = ScoreHistogram()
        registry.register(self._scores)
        self._waiting = Gauge("queue_depth", "Admitted and not yet in a batch.", model, **common)
        self._admitted_bytes = Gauge("admitted_bytes", "What requests may hold.", model, **common)
        Gauge("requests_in_flight", "Admitted and not yet answered.", **common).set_function(
            in_flight
        )
        Gauge("upload_bytes", "Received and not yet admitted.", **common).set_function(upload_bytes)
        self._refusals("", UploadError.reason)
        self._families_by_model = (
            *(request_duration, stage_duration, requests, refusals, detections),
            *(self._waiting, self._admitted_bytes),
        )

    def register_model(
        self, model: str, *, waiting: Callable[[], int], admitted_bytes: Callable[[], int]
    ) -> None:
        """Starts a model's series. Counters start at zero, so that a rate sees their first step."""
        self._waiting.labels(model).set_function(waiting)
        self._admitted_bytes.labels(model).set_function(admitted_bytes)
        self._request_duration(model)
        self._scores.watch(model)
        for code in (Code.OK, Code.INTERNAL):
            self._requests(model, code.name)
        for kind in Refusal.__subclasses__():
            self._refusals(model, kind.reason)

    def forget_model(self, model: str) -> None:
        self._scores.forget(model)
        for family in self._families_by_model:
            family.remove_by_labels({"model": model})
        for series in (
            *(self._request_duration, self._stage_duration),
            *(self._requests, self._refusals, self._detections),
        ):
            series.cache_clear()

    def observe(self, call: Call, outcome: Result | Failure) -> None:
        """Counts how one request ended."""
        for stage, stage_seconds in call.spans.items():
            self._stage_duration(call.model, stage).observe(stage_seconds)
        if isinstance(outcome, Result):
            code, reason = Code.OK, ""
            self._request_duration(call.model).observe(time.monotonic() - call.arrived)
            self._scores.observe(call.model, outcome.instances.scores)
            for label, count in Tally(outcome.instances.labels).items():
                self._detections(call.model, label).inc(count)
        else:
            code, reason = outcome.code, outcome.reason
        self._requests(call.model, code.name).inc()
        if reason:
            self._refusals(call.model, reason).inc()
