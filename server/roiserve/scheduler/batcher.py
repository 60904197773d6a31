"""Dynamic batching: hands batches from the models' queues to the devices, and results back."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any

from roiserve.core.errors import DeviceFailure, DeviceMemoryError, NotServingError
from roiserve.core.health import Health
from roiserve.core.images import DecodedImage
from roiserve.core.jobs import JobResult
from roiserve.engines.engine import Engine
from roiserve.scheduler.served_model import QueuedJob, ServedModel
from roiserve.scheduler.worker import Worker

_log = logging.getLogger(__name__)
_TOO_LATE = "the job could not finish by its deadline"
_DEVICE_FAILED = "the server's device has failed, and the server is ending"


class Batcher:
    """Gives each free worker the next batch. The models take turns."""

    def __init__(self, workers: Sequence[Worker], health: Health) -> None:
        self.workers = workers
        self.models = deque[ServedModel]()
        """In the order of their turns."""
        self.is_warming_up = True
        """Whether engines may prepare shapes, at a load and between batches."""
        self._is_loading = False
        self._health = health
        self._tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Puts off the shapes that can wait, since a load needs the device's time and memory."""
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False
            self.dispatch()

    async def between_batches(self, worker: Worker, work: Callable[[], object]) -> None:
        """Runs `work` on a worker's thread. It takes no batch meanwhile, so none goes stale."""
        worker.pending_maintenance += 1
        await self._run_paused(worker, work)

    async def _run_paused(self, worker: Worker, work: Callable[[], object]) -> None:
        try:
            await asyncio.sleep(0)  # a batch that has just been taken goes first
            await worker.call(work)
        except DeviceFailure as failure:
            self._health.fail(failure)
            raise
        finally:
            worker.pending_maintenance -= 1
            self.dispatch()

    def dispatch(self) -> None:
        if self._health.failure:
            for model in self.models:
                _fail(model.queue.pop_expired(float("inf")), NotServingError, _DEVICE_FAILED)
            return
        while free := [worker for worker in self.workers if worker.can_take_a_batch]:
            worker = min(free, key=lambda worker: worker.batches_in_flight)
            if not (next_batch := self._next_batch(worker)):
                break
            worker.batches_in_flight += 1
            self._spawn(self._execute(worker, *next_batch))
        for worker in self.workers:
            if self.is_warming_up and not worker.pending_maintenance:
                self._continue_warm_up(worker)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _continue_warm_up(self, worker: Worker) -> None:
        """Prepares one more shape of batch, if an engine has one that is due."""
        is_idle = not (worker.batches_in_flight or self._is_loading)
        for model in (model for model in self.models if model.is_loaded):
            engine = model.current.engines[worker.device]
            if images := engine.next_batch_to_prepare(is_idle):
                worker.pending_maintenance += 1
                self._spawn(self._prepare(worker, engine, images))
                return

    async def _prepare(self, worker: Worker, engine: Engine, images: list[DecodedImage]) -> None:
        try:
            await self._run_paused(worker, partial(engine.prepare, images))
        except Exception as error:  # such batches can still run, only more slowly
            height, width = images[0].canvas
            _log.warning(
                "warning: cannot prepare %s for batches of %d on a canvas of %d by %d: %s",
                *(engine.name, len(images), width, height, error),
            )

    def _next_batch(self, worker: Worker) -> tuple[ServedModel, list[QueuedJob]] | None:
        """The next model's batch. So a quiet model waits for at most one batch of each other."""
        now = time.monotonic()
        for _ in range(len(self.models)):
            self.models.rotate(-1)
            model = self.models[-1]
            if model.queue:
                _fail(model.queue.pop_expired(now), TimeoutError, _TOO_LATE)
            if model.queue:
                return model, model.queue.take_batch(model.max_batch_size(worker.device), now)
        return None

    async def _execute(self, worker: Worker, model: ServedModel, batch: list[QueuedJob]) -> None:
        model.images_in_engine += len(batch)
        try:
            await self._run_or_split(worker, model, batch)
        except DeviceFailure as failure:
            self._health.fail(failure)
            _fail(batch, NotServingError, _DEVICE_FAILED)
        finally:
            model.images_in_engine -= len(batch)
            worker.batches_in_flight -= 1
            self.dispatch()

    async def _run_or_split(
        self, worker: Worker, model: ServedModel, batch: list[QueuedJob]
    ) -> None:
        """Runs a batch, or its halves if it fails: they may fit, or one image may be at fault."""
        now = time.monotonic()
        _fail([job for job in batch if job.deadline <= now], TimeoutError, _TOO_LATE)
        batch = [job for job in batch if not job.result.done()]
        if not batch:
            return
        try:
            await self._run_batch(worker, model, batch)
            return
        except DeviceFailure:
            raise
        except Exception as error:
            if len(batch) == 1:
                _fail_alone(batch[0], error)
                return
        model.metrics.split_batches.inc()
        middle = len(batch) // 2
        for half in (batch[:middle], batch[middle:]):
            await self._run_or_split(worker, model, half)

    async def _run_batch(self, worker: Worker, model: ServedModel, batch: list[QueuedJob]) -> None:
        started, engine = time.monotonic(), batch[0].loaded.engines[worker.device]
        images = [job.image for job in batch]
        result = await worker.run(engine, images)
        now = time.monotonic()
        model.queue.record_batch(batch, started, now)
        model.metrics.observe_batch(images)
        stages = {"infer": now - started, **result.stage_seconds}
        for job, instances in zip(batch, result.instances, strict=True):
            if not job.result.done():
                stage_seconds = {"queue": started - job.queued_at, **stages}
                job.result.set_result(JobResult(instances, len(batch), stage_seconds))


def _fail_alone(job: QueuedJob, error: Exception) -> None:
    if isinstance(error, DeviceMemoryError):
        _fail([job], DeviceMemoryError, f"{error}, even for this image alone")
    elif job.result.done():
        _log.error("The model failed, after its caller had left", exc_info=error)
    else:
        job.result.set_exception(error)


def _fail(jobs: Iterable[QueuedJob], kind: type[Exception], cause: str) -> None:
    for job in jobs:
        if not job.result.done():
            job.result.set_exception(kind(cause))
