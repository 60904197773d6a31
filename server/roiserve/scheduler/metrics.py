"""The Prometheus metrics of batches, devices and model versions."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info

from roiserve.core.health import Health
from roiserve.core.images import DecodedImage
from roiserve.engines.engine import Engine
from roiserve.engines.hardware import gpu_memory

_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class SchedulerMetrics:
    """The scheduler's metric families."""

    def __init__(self, registry: CollectorRegistry) -> None:
        common: dict[str, Any] = {"namespace": "roiserve", "registry": registry}
        model = ["model"]
        self.batch_size = Histogram(
            "batch_size", "Images in each batch.", model, buckets=_BATCH_SIZES, **common
        )
        self.pixels = Counter("canvas_pixels", "Pixels that the model ran on.", model, **common)
        self.padding = Counter("padding_pixels", "Those that were padding.", model, **common)
        self.split_batches = Counter(
            "split_batches", "Batches that failed, and were tried again in halves.", model, **common
        )
        self.reloads = Counter(
            "reloads", "Tries at a changed model.", [*model, "outcome"], **common
        )
        self.ready = Gauge("model_ready", "1 while it should be sent calls.", model, **common)
        self.stale = Gauge("model_stale", "1 while its files fail to load.", model, **common)
        plan = ["digest", "family", "engine", "precision"]
        self.model_info = Gauge("model_info", "What is served.", [*model, *plan], **common)
        self.model_version = Gauge(
            "model_version_info", "Its weights and settings.", [*model, "version"], **common
        )
        self._busy = Counter("engine_busy_seconds", "Time with a batch.", ["device"], **common)
        self._gpu_memory = Gauge("gpu_memory_bytes", "By kind.", ["device", "kind"], **common)
        versions = {"version": version("roiserve"), "torch": version("torch")}
        Info("build", "Versions.", **common).info(versions)

    def forget_model(self, model: str) -> None:
        for family in (
            *(self.batch_size, self.pixels, self.padding, self.split_batches, self.reloads),
            *(self.ready, self.stale, self.model_info, self.model_version),
        ):
            family.remove_by_labels({"model": model})

    def register_device(self, device: str) -> Counter:
        """Starts reporting a device's memory, and returns the counter of its busy seconds."""
        for kind, measure in gpu_memory(device).items():
            self._gpu_memory.labels(device, kind).set_function(measure)
        return self._busy.labels(device)


class ModelMetrics:
    """The series of one model. Counters start at zero, so that a rate sees their first step."""

    def __init__(self, metrics: SchedulerMetrics, model: str, health: Health) -> None:
        self._model, self._families, self._health = model, metrics, health
        self.split_batches = metrics.split_batches.labels(model)
        self.reloads = {name: metrics.reloads.labels(model, name) for name in ("loaded", "failed")}
        self.stale = metrics.stale.labels(model)
        self._batch_size = metrics.batch_size.labels(model)
        self._pixels, self._padding = metrics.pixels.labels(model), metrics.padding.labels(model)

    def report_readiness(self) -> None:
        """Starts `model_ready`. A folder that never loads has none, since the server is ready."""
        self._families.ready.labels(self._model).set_function(self._health.is_ready)

    def set_model_info(self, engine: Engine, model_version: str) -> None:
        """Replaces the series that say what is served with this engine's."""
        plan = engine.plan
        info = (engine.digest, engine.spec.family, plan.engine, plan.precision)
        for family, labels in (
            (self._families.model_info, info),
            (self._families.model_version, (model_version,)),
        ):
            family.remove_by_labels({"model": self._model})
            family.labels(self._model, *labels).set(1)
        self.report_readiness()

    def observe_batch(self, images: Sequence[DecodedImage]) -> None:
        pixels = len(images) * images[0].canvas.area
        self._batch_size.observe(len(images))
        self._pixels.inc(pixels)
        self._padding.inc(pixels - sum(image.resized.area for image in images))
