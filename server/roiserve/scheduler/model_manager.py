"""Loads, reloads and removes models as their folders change. Calls go on meanwhile."""

import asyncio
import logging
import time
import weakref
from collections.abc import Hashable, Sequence

from roiserve.core.errors import DeviceFailure, RoiserveError
from roiserve.core.health import Health
from roiserve.scheduler.loader import Loader
from roiserve.scheduler.registry import ModelRegistry
from roiserve.scheduler.served_model import FindSources, ModelSource, ServedModel

_log = logging.getLogger(__name__)
_WATCH_SECONDS = 1.0
_POLL_SECONDS = 0.1
_OLD_VERSION_SECONDS = 10.0
_Survey = dict[str, tuple[ModelSource, Hashable]]
"""The models that should be served, by name, each with the stamp of its files."""


class ModelManager:
    """Keeps the served models in step with their files, one change at a time."""

    def __init__(
        self,
        named: Sequence[ModelSource],
        find_sources: FindSources,
        roster: ModelRegistry,
        loader: Loader,
        health: Health,
    ) -> None:
        """The `named` models stay for good. Those of `find_sources` come and go."""
        self._named, self._find_sources = named, find_sources
        self._roster, self._loader, self._health = roster, loader, health
        self._found: Sequence[ModelSource] = ()
        self._finding_fault = ""
        self._one_at_a_time = asyncio.Lock()
        for source in named:
            roster.add(source).metrics.report_readiness()

    async def load(self) -> None:
        """Loads every model for the first time. Raises if a named one cannot be served."""
        async with self._one_at_a_time:
            self._found = await asyncio.to_thread(self._find_sources)
            for model in self._roster.models.values():
                await self._loader.load(model)
                self._roster.list(model)
            await self._loader.release_memory()
        for source in self._found:
            if source.name not in self._roster.models:
                await self._update(source)
        if not self._roster.listed:
            _log.warning("warning: there is no model to serve yet, so health checks fail")

    async def reload(self) -> None:
        """Removes the models whose folders have gone, and loads those that are new or changed."""
        survey = await asyncio.to_thread(self._survey)
        for name in self._roster.models.keys() - survey.keys():
            await self._remove(name)
        for source, _ in survey.values():
            await self._update(source)

    async def watch(self) -> None:
        """As `reload`, but for changes that have stood still, so as not to catch a copy."""
        before = await asyncio.to_thread(self._survey)
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            survey = await asyncio.to_thread(self._survey)
            for name in self._roster.models.keys() - survey.keys() - before.keys():
                await self._remove(name)
            for name, (source, stamp) in survey.items():
                model = self._roster.models.get(name)
                has_settled = name in before and stamp == before[name][1]
                is_untried = model is None or stamp != model.tried_fingerprint
                if has_settled and is_untried:
                    await self._update(source)
            before = survey

    def _survey(self) -> _Survey:
        try:
            self._found, self._finding_fault = self._find_sources(), ""
        except RoiserveError as error:  # a volume that is away for a moment must not unload all
            if str(error) != self._finding_fault:
                _log.error("The models stay as they were: %s", error)
            self._finding_fault = str(error)
        sources = {source.name: source for source in (*self._found, *self._named)}
        return {name: (source, source.fingerprint()) for name, source in sources.items()}

    async def _update(self, source: ModelSource) -> None:
        """Loads a model that is new or has changed. If that fails, what was served stays."""
        async with self._one_at_a_time:
            model = self._roster.models.get(source.name) or self._roster.add(source)
            model.tried_fingerprint = await asyncio.to_thread(source.fingerprint)
            if model.tried_fingerprint == model.serving_fingerprint:
                model.metrics.stale.set(False)
                _log.info("%s has not changed", model.name)
                return
            old = weakref.ref(model.current) if model.is_loaded else None
            try:
                await self._loader.load(model)
            except DeviceFailure as failure:
                self._health.fail(failure)
                return
            except Exception as error:
                _report_failure(model, error)
                self._health.notify()
            else:
                self._roster.list(model)
                model.metrics.stale.set(False)
                if old is not None:
                    model.metrics.reloads["loaded"].inc()
                give_up_at = time.monotonic() + _OLD_VERSION_SECONDS
                while old and old() and time.monotonic() < give_up_at:  # its last requests hold it
                    await asyncio.sleep(_POLL_SECONDS)
            await self._loader.release_memory()

    async def _remove(self, name: str) -> None:
        """Takes no more requests for a model, and frees it once those that it has are answered."""
        async with self._one_at_a_time:
            if not (model := self._roster.models.get(name)):
                return
            self._roster.unlist(model)
            while model.holders:
                await asyncio.sleep(_POLL_SECONDS)
            self._roster.remove(model)
            _log.info("Removed %s, since its folder has gone", name)
            del model
            await self._loader.release_memory()


def _report_failure(model: ServedModel, error: Exception) -> None:
    model.metrics.reloads["failed"].inc()
    model.metrics.stale.set(True)
    model.has_only_failed = not model.is_loaded
    if model.is_loaded:
        version = model.current.version.model_version
        outcome = f"Cannot reload {model.name}, so version {version:.12} goes on serving"
    else:
        outcome = f"Cannot load {model.name}, so it is not served"
    _log.error("%s: %s", outcome, error, exc_info=not isinstance(error, RoiserveError))
