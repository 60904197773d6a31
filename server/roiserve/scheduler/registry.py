"""The models that the scheduler knows, and which of them take new requests."""

from roiserve.core.errors import ModelError
from roiserve.core.health import Health
from roiserve.scheduler.batcher import Batcher
from roiserve.scheduler.metrics import ModelMetrics, SchedulerMetrics
from roiserve.scheduler.served_model import ModelSource, ServedModel


class ModelRegistry:
    """A model is added, then listed once it has loaded, then unlisted, and then removed."""

    def __init__(self, batcher: Batcher, metrics: SchedulerMetrics, health: Health) -> None:
        self._batcher, self._metrics, self._health = batcher, metrics, health
        self.models: dict[str, ServedModel] = {}
        self.listed: tuple[str, ...] = ()
        """In the order of their first loads."""

    def add(self, source: ModelSource) -> ServedModel:
        if source.name in self.models:
            raise ModelError(f"two models are named {source.name}; name one as NAME=PATH")
        model = ServedModel(source, ModelMetrics(self._metrics, source.name, self._health))
        self.models[model.name] = model
        self._batcher.models.append(model)
        return model

    def list(self, model: ServedModel) -> None:
        """Announces a model's new version, and lists the model if it is the first."""
        if model.name not in self.listed:
            self.listed += (model.name,)
        self._health.set_has_models(True)

    def unlist(self, model: ServedModel) -> None:
        self.listed = tuple(name for name in self.listed if name != model.name)
        self._health.set_has_models(bool(self.listed))

    def remove(self, model: ServedModel) -> None:
        """Forgets a model that no request holds."""
        del self.models[model.name]
        self._batcher.models.remove(model)
        self._metrics.forget_model(model.name)
        self._health.notify()
