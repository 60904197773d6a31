"""Each model's own admission, so that a busy model cannot shut out a quiet one."""

from collections.abc import Iterator

from roiserve.core.errors import UnknownModelError, quoted
from roiserve.scheduler.interface import Scheduler
from roiserve.service.admission import Admission, Limits
from roiserve.service.metrics import ServiceMetrics
from roiserve.service.shared_counters import SharedCounters

_NO_DEFAULT = "there is no default model, so name one"


class ModelAdmissions:
    """An `Admission` for each of the scheduler's models, as they come and go."""

    def __init__(
        self,
        scheduler: Scheduler,
        limits: Limits,
        metrics: ServiceMetrics,
        counters: SharedCounters | None,
    ) -> None:
        self._counters = counters
        self._scheduler, self._limits, self._metrics = scheduler, limits, metrics
        self._by_model: dict[str, Admission] = {}
        scheduler.health.subscribers.append(self._sync_models)

    def __iter__(self) -> Iterator[Admission]:
        return iter(self._by_model.copy().values())  # the metrics are read on another thread

    def find(self, model: str) -> tuple[str, Admission]:
        """A served model's name and admission. An empty name means the default model."""
        served = self._scheduler.model_names
        if not served:
            raise UnknownModelError("this server has no model yet")
        name = model or self._scheduler.default_model
        if name is None or name not in served:
            cause = f"no model is named {quoted(name)}" if name else _NO_DEFAULT
            raise UnknownModelError(f"{cause}; this server has {', '.join(served)}")
        return name, self._by_model[name]

    def _sync_models(self) -> None:
        served = self._scheduler.model_names
        for name, admission in list(self._by_model.items()):
            if name not in served and not admission.requests:
                del self._by_model[name]
                self._metrics.forget_model(name)
        for name in served:
            if name not in self._by_model:
                self._add(name)
            self._by_model[name].max_bytes = self._limits.bytes_per_model(len(served))

    def _add(self, model: str) -> None:
        shared_usage = self._counters.model_usage(model) if self._counters else None
        admission = Admission(self._limits.requests, self._limits.bytes, shared_usage)
        self._by_model[model] = admission

        def waiting() -> int:
            return max(0, admission.requests - self._scheduler.images_in_engine(model))

        self._metrics.register_model(model, waiting=waiting, admitted_bytes=lambda: admission.bytes)
