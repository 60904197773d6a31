"""Hot reload: loads, reloads and removes models as their folders change, while calls go on."""

import asyncio
import logging
import time
import weakref
from collections.abc import Hashable, Sequence

from roiserve.core.errors import DeviceFailure, ModelError, RoiserveError
from roiserve.core.health import Health
from roiserve.engines.hardware import release_memory
from roiserve.scheduler.batcher import Batcher
from roiserve.scheduler.loader import load_version
from roiserve.scheduler.metrics import ModelMetrics, SchedulerMetrics
from roiserve.scheduler.served_model import FindSources, ModelSource, ServedModel

_log = logging.getLogger(__name__)
_WATCH_SECONDS = 1.0
_POLL_SECONDS = 0.1
_OLD_VERSION_SECONDS = 10.0
_Scan = dict[str, tuple[ModelSource, Hashable]]
"""The models that should be served, by name, each with the fingerprint of its files."""


class ModelManager:
    """Keeps the served models in step with their files, one change at a time.

    A model is added, then listed once it has loaded, then unlisted, and then removed.
    """

    def __init__(
        self,
        named: Sequence[ModelSource],
        find_sources: FindSources,
        batcher: Batcher,
        metrics: SchedulerMetrics,
        health: Health,
    ) -> None:
        """The `named` models stay for good. Those of `find_sources` come and go."""
        self.models: dict[str, ServedModel] = {}
        self.listed: tuple[str, ...] = ()
        """The models that take new requests, in the order of their first loads."""
        self._static_sources, self._find_sources = named, find_sources
        self._batcher, self._metrics, self._health = batcher, metrics, health
        self._discovered_sources: Sequence[ModelSource] = ()
        self._last_scan_error = ""
        self._lock = asyncio.Lock()
        for source in named:
            self._add(source).metrics.report_readiness()

    async def load(self) -> None:
        """Loads every model for the first time. Raises if a named one cannot be served."""
        async with self._lock:
            self._discovered_sources = await asyncio.to_thread(self._find_sources)
            for model in self.models.values():
                await self._load_and_list(model)
            await self._release_memory()
        for source in self._discovered_sources:
            if source.name not in self.models:
                await self._update(source)
        if not self.listed:
            _log.warning("warning: there is no model to serve yet, so health checks fail")

    async def reload(self) -> None:
        """Removes the models whose folders have gone, and loads those that are new or changed."""
        scan = await asyncio.to_thread(self._scan)
        for name in self.models.keys() - scan.keys():
            await self._remove(name)
        for source, _ in scan.values():
            await self._update(source)

    async def watch(self) -> None:
        """As `reload`, but for changes that have stood still, so as not to catch a copy."""
        before = await asyncio.to_thread(self._scan)
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            scan = await asyncio.to_thread(self._scan)
            for name in self.models.keys() - scan.keys() - before.keys():
                await self._remove(name)
            for name, (source, fingerprint) in scan.items():
                model = self.models.get(name)
                has_settled = name in before and fingerprint == before[name][1]
                is_untried = model is None or fingerprint != model.tried_fingerprint
                if has_settled and is_untried:
                    await self._update(source)
            before = scan

    def _scan(self) -> _Scan:
        try:
            self._discovered_sources, self._last_scan_error = self._find_sources(), ""
        except RoiserveError as error:  # a volume that is away for a moment must not unload all
            if str(error) != self._last_scan_error:
                _log.error("The models stay as they were: %s", error)
            self._last_scan_error = str(error)
        sources = {
            source.name: source for source in (*self._discovered_sources, *self._static_sources)
        }
        return {name: (source, source.fingerprint()) for name, source in sources.items()}

    def _add(self, source: ModelSource) -> ServedModel:
        if source.name in self.models:
            raise ModelError(f"two models are named {source.name}; name one as NAME=PATH")
        model = ServedModel(source, ModelMetrics(self._metrics, source.name, self._health))
        self.models[model.name] = model
        self._batcher.models.append(model)
        return model

    async def _load_and_list(self, model: ServedModel) -> None:
        await load_version(model, self._batcher)
        if model.name not in self.listed:
            self.listed += (model.name,)
        self._health.set_has_models(True)  # which also announces the new version

    async def _update(self, source: ModelSource) -> None:
        """Loads a model that is new or has changed. If that fails, what was served stays."""
        async with self._lock:
            model = self.models.get(source.name) or self._add(source)
            model.tried_fingerprint = await asyncio.to_thread(source.fingerprint)
            if model.tried_fingerprint == model.serving_fingerprint:
                model.metrics.stale.set(False)
                _log.info("%s has not changed", model.name)
                return
            old = weakref.ref(model.current) if model.is_loaded else None
            try:
                await self._load_and_list(model)
            except DeviceFailure as failure:
                self._health.fail(failure)
                return
            except Exception as error:
                _report_failure(model, error)
                self._health.notify()
            else:
                model.metrics.stale.set(False)
                if old is not None:
                    model.metrics.reloads["loaded"].inc()
                give_up_at = time.monotonic() + _OLD_VERSION_SECONDS
                while old and old() and time.monotonic() < give_up_at:  # its last requests hold it
                    await asyncio.sleep(_POLL_SECONDS)
            await self._release_memory()

    async def _remove(self, name: str) -> None:
        """Takes no more requests for a model, and frees it once those that it has are answered."""
        async with self._lock:
            if not (model := self.models.get(name)):
                return
            self.listed = tuple(other for other in self.listed if other != name)
            self._health.set_has_models(bool(self.listed))
            while model.lease_count:
                await asyncio.sleep(_POLL_SECONDS)
            del self.models[name]
            self._batcher.models.remove(model)
            self._metrics.forget_model(name)
            self._health.notify()
            _log.info("Removed %s, since its folder has gone", name)
            del model
            await self._release_memory()

    async def _release_memory(self) -> None:
        await self._batcher.between_batches(self._batcher.workers[0], release_memory)


def _report_failure(model: ServedModel, error: Exception) -> None:
    model.metrics.reloads["failed"].inc()
    model.metrics.stale.set(True)
    model.is_broken = not model.is_loaded
    if model.is_loaded:
        version = model.current.version.model_version
        outcome = f"Cannot reload {model.name}, so version {version:.12} goes on serving"
    else:
        outcome = f"Cannot load {model.name}, so it is not served"
    _log.error("%s: %s", outcome, error, exc_info=not isinstance(error, RoiserveError))
