"""One model's queue, and the loop that feeds its engine.

There is no timer. Whenever the engine is free it takes what is waiting, so batches grow with the
load and a lone request does not wait for company.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from roiserve.engines.engine import Engine
from roiserve.images.decoding import DecodedImage
from roiserve.models.detector import Found
from roiserve.serving.metrics import ModelMetrics


class Outcome(NamedTuple):
    found: list[Found]
    batch_size: int


@dataclass(eq=False)
class _Job:
    image: DecodedImage
    queued_at: float
    outcome: asyncio.Future[Outcome]


class Batcher:
    def __init__(self, engine: Engine, max_batch_size: int | None, metrics: ModelMetrics) -> None:
        self.engine = engine
        self.metrics = metrics
        self._max_batch_size = max_batch_size or engine.default_batch_size
        self._waiting: list[_Job] = []
        self._arrival = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._loop: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self.engine.warm_up, self._max_batch_size))
        self._loop = asyncio.create_task(self._feed_engine())

    async def close(self) -> None:
        if self._loop:
            self._loop.cancel()
        await asyncio.to_thread(self._thread.shutdown)

    async def detect(self, image: DecodedImage) -> Outcome:
        job = _Job(image, time.perf_counter(), asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._arrival.set()
        try:
            return await job.outcome
        finally:
            if job in self._waiting:  # the caller has left
                self._waiting.remove(job)

    async def _feed_engine(self) -> None:
        while True:
            await self._arrival.wait()
            self._arrival.clear()
            while batch := self._take_batch():
                try:
                    await self._run(batch)
                except Exception as error:  # this batch fails, and the next gets its own chance
                    for job in batch:
                        if not job.outcome.done():
                            job.outcome.set_exception(error)

    def _take_batch(self) -> list[_Job]:
        """The oldest job, so that no canvas starves, and the next oldest on its canvas."""
        live = [job for job in self._waiting if not job.outcome.cancelled()]
        alike = (job for job in live if job.image.canvas == live[0].image.canvas)
        batch = list(islice(alike, self._max_batch_size))
        self._waiting = [job for job in live if job not in batch]
        return batch

    async def _run(self, batch: list[_Job]) -> None:
        started = time.perf_counter()
        images = [job.image for job in batch]
        result = await asyncio.wrap_future(self._thread.submit(self.engine.run, images))
        stages = {"infer": time.perf_counter() - started, **result.stage_seconds}
        self.metrics.batch_size.observe(len(batch))
        for job, found in zip(batch, result.found, strict=True):
            self.metrics.observe_stages(queue=started - job.queued_at, **stages)
            if not job.outcome.cancelled():
                job.outcome.set_result(Outcome(found, len(batch)))
