"""All that the scheduler keeps for one model: its source, its versions and its queue."""

import asyncio
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

from roiserve.core.images import DecodedImage
from roiserve.core.jobs import JobResult
from roiserve.engines.engine import Engine
from roiserve.scheduler.interface import ModelVersion
from roiserve.scheduler.metrics import ModelMetrics
from roiserve.scheduler.queue import Queue


class ModelSource(Protocol):
    """Where a model is loaded from."""

    @property
    def name(self) -> str: ...

    def fingerprint(self) -> Hashable:
        """A value that changes whenever the model's files do."""

    def open(self, device: str) -> Engine: ...


FindSources = Callable[[], Sequence[ModelSource]]
"""Lists the models that a directory holds just now. It may raise `RoiserveError`."""


@dataclass(frozen=True, eq=False)
class LoadedVersion:
    """One version of a model, with its engine on each device."""

    version: ModelVersion
    engines: Mapping[str, Engine]


@dataclass(eq=False)
class QueuedJob:
    """A job from when it joins its model's queue, with the future that its sender awaits."""

    loaded: LoadedVersion
    image: DecodedImage
    queued_at: float
    deadline: float
    caller: Hashable
    result: asyncio.Future[JobResult]

    @property
    def shape(self) -> Hashable:
        return self.loaded, self.image.canvas


class ServedModel:
    """One model's state in the scheduler."""

    current: LoadedVersion
    """Set by the first load, which comes before any request."""

    def __init__(self, source: ModelSource, metrics: ModelMetrics) -> None:
        self.name, self.source, self.metrics = source.name, source, metrics
        self.queue = Queue[QueuedJob]()
        self.images_in_engine = 0
        self.versions = WeakValueDictionary[int, LoadedVersion]()
        """By number: the current version, and older ones for as long as a request holds them."""
        self.lease_count = 0
        """The requests that hold any of its versions."""
        self.serving_fingerprint: Hashable = None
        self.tried_fingerprint: Hashable = None
        """Of the files that are being served, and of those that were last tried."""
        self.is_broken = False
        """Whether a load has failed, and none has succeeded."""
        self._loads = 0

    @property
    def is_loaded(self) -> bool:
        return self._loads > 0

    def max_batch_size(self, device: str) -> int:
        """The most that any version takes on a device. Short memory may lower it at any time."""
        return min(loaded.engines[device].plan.batch_size for loaded in self.versions.values())

    def switch_to(self, engines: Mapping[str, Engine]) -> None:
        """Makes a new version of these engines, by device, and gives it all new requests."""
        self._loads += 1
        self.is_broken = False
        first = next(iter(engines.values()))
        version = ModelVersion(
            name=self.name,
            number=self._loads,
            digest=first.digest,
            model_version=_model_version(list(engines.values())),
            plan=str(first.plan),
            spec=first.spec,
            sizing=first.sizing,
            extra_outputs=first.extra_outputs,
        )
        self.current = LoadedVersion(version, engines)
        self.versions[version.number] = self.current
        self.metrics.set_model_info(first, version.model_version)


def _model_version(engines: Sequence[Engine]) -> str:
    """A digest of all that decides the answers: the weights, the settings and any rounding."""
    first = engines[0]
    # Defaults are left out, so that a new setting does not change every model's version.
    settings = first.spec.model_dump_json(exclude_defaults=True)
    precision_tags = sorted({name for engine in engines for name in engine.precision_tags})
    return hashlib.sha256(" ".join([first.digest, settings, *precision_tags]).encode()).hexdigest()
