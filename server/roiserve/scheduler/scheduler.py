"""The scheduler that owns this process's devices."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry

from roiserve.core.health import Health
from roiserve.core.jobs import Job, JobResult
from roiserve.scheduler.batcher import Batcher
from roiserve.scheduler.interface import ModelVersion
from roiserve.scheduler.metrics import SchedulerMetrics
from roiserve.scheduler.model_manager import ModelManager
from roiserve.scheduler.served_model import FindSources, ModelSource, QueuedJob
from roiserve.scheduler.worker import Worker


class DeviceScheduler:
    """A `Scheduler` with a queue for each model, and a worker for each device."""

    def __init__(
        self,
        sources: Sequence[ModelSource],
        devices: Sequence[str],
        stuck_seconds: float,
        registry: CollectorRegistry,
        find_sources: FindSources,
    ) -> None:
        """No model is loaded until `model_manager.load` is called.

        The first of `sources` is the default. A model that is only found never is, since which
        ones are there is not a choice of who should answer.
        """
        self.default_model = sources[0].name if sources else None
        self.devices = list(devices)
        self.health, metrics = Health(), SchedulerMetrics(registry)
        workers = [Worker(name, stuck_seconds, metrics.register_device(name)) for name in devices]
        self._batcher = batcher = Batcher(workers, self.health)
        self.model_manager = ModelManager(sources, find_sources, batcher, metrics, self.health)
        self.models = self.model_manager.models

    @property
    def model_names(self) -> Sequence[str]:
        return self.model_manager.listed

    @property
    def broken_model_names(self) -> Sequence[str]:
        return [name for name, model in self.models.items() if model.is_broken]

    def version(self, model: str) -> ModelVersion:
        return self.models[model].current.version

    @contextmanager
    def lease_version(self, model: str) -> Iterator[ModelVersion]:
        served = self.models[model]
        loaded = served.current  # this reference is what keeps its engines alive
        served.lease_count += 1
        try:
            yield loaded.version
        finally:
            served.lease_count -= 1

    def expected_seconds(self, model: str, ahead: int) -> float:
        return self.models[model].queue.expected_seconds(ahead, time.monotonic())

    def seconds_per_image(self, model: str) -> float:
        """The pace at which the model's backlog is moving, or zero if that is unknown."""
        served = self.models[model]
        ahead = len(served.queue) + served.images_in_engine
        return self.expected_seconds(model, ahead) / (ahead + 1)

    def images_in_engine(self, model: str) -> int:
        served = self.models.get(model)  # a scrape may meet its removal
        return served.images_in_engine if served else 0

    async def run(self, job: Job) -> JobResult:
        queued = self.add(job)
        queue = self.models[job.model].queue
        self.dispatch()
        try:
            return await queued.result
        finally:
            queue.discard(queued)  # if the caller has left
            del queued  # or an error's traceback would hold the image in a cycle

    def add(self, job: Job) -> QueuedJob:
        """Queues a job without a task of its own. Call `dispatch` after adding some."""
        model, result = self.models[job.model], asyncio.Future[JobResult]()
        loaded = model.versions[job.version]
        queued = QueuedJob(loaded, job.image, time.monotonic(), job.deadline, job.caller, result)
        model.queue.add(queued)
        return queued

    def dispatch(self) -> None:
        self._batcher.dispatch()

    def cancel_job(self, job: QueuedJob) -> None:
        """Cancels a job that still waits. One that an engine has taken runs to its end."""
        model = self.models.get(job.loaded.version.name)
        if model and job in model.queue:
            model.queue.discard(job)
            job.result.cancel()

    def stop_warming_up(self) -> None:
        """From now on, the only work is that of requests."""
        self._batcher.is_warming_up = False

    def close(self) -> None:
        for worker in self._batcher.workers:
            worker.close()
