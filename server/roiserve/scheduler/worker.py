"""One device's threads, and the time limit on their work."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from prometheus_client import Counter

from roiserve.core.errors import DeviceFailure
from roiserve.core.images import DecodedImage
from roiserve.engines.engine import BatchResult, Engine, LaunchFn
from roiserve.scheduler.watchdog import Watchdog
from roiserve.system.threads import ThreadPool

_Result = TypeVar("_Result")
_WARM_UP_TIMEOUT_FACTOR = 15  # the first batch of a shape may tune, compile and capture


class Worker:
    """Runs every model's batches on one device, in turn."""

    def __init__(self, device: str, stuck_seconds: float, busy: Counter) -> None:
        self.device = device
        # With two, the host prepares one batch while a GPU runs the other.
        self.max_batches_in_flight = 2 if device.startswith("cuda") else 1
        self.batches_in_flight = 0
        self.pending_maintenance = 0
        """The jobs between batches, such as a warm-up's, that wait for its thread or are on it."""
        self._busy, self._counted_until = busy, 0.0
        self._is_between_batches = False
        # A batch's next round may have to wait for a warm-up, which is no fault of its own.
        self._batch_watchdog = Watchdog(stuck_seconds, lambda: self._is_between_batches)
        self._warm_up_watchdog = Watchdog(_WARM_UP_TIMEOUT_FACTOR * stuck_seconds)
        self._launcher = ThreadPool(1, "engine")
        self._wait_threads = ThreadPool(self.max_batches_in_flight, "results")

    @property
    def can_take_a_batch(self) -> bool:
        return not self.pending_maintenance and self.batches_in_flight < self.max_batches_in_flight

    async def run(self, engine: Engine, images: Sequence[DecodedImage]) -> BatchResult:
        started = time.monotonic()
        try:
            if self.max_batches_in_flight == 1:  # then this thread can wait for the result
                return await self._step(self._launcher, lambda: engine.run(images))
            step: BatchResult | LaunchFn = partial(engine.start, images)
            while not isinstance(step, BatchResult):
                wait = await self._step(self._launcher, step)
                step = await self._step(self._wait_threads, wait)
            return step
        finally:  # batches may overlap, and a moment counts once
            now = time.monotonic()
            self._busy.inc(now - max(started, self._counted_until))
            self._counted_until = now

    async def call(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the thread that starts the batches, with a warm-up's longer limit."""

        def between_batches() -> _Result:
            self._is_between_batches = True
            try:
                return work()
            finally:
                self._is_between_batches = False

        try:
            return await self._warm_up_watchdog.watch(self._launcher.run(between_batches))
        except TimeoutError:
            self._is_between_batches = False  # so that the batches behind it end too
            raise self._stuck("a warm-up", self._warm_up_watchdog) from None

    async def _step(self, thread: ThreadPool, work: Callable[[], _Result]) -> _Result:
        try:
            return await self._batch_watchdog.watch(thread.run(work))
        except TimeoutError:
            raise self._stuck("a batch", self._batch_watchdog) from None

    def _stuck(self, work: str, watchdog: Watchdog) -> DeviceFailure:
        return DeviceFailure(
            f"the engine on {self.device} is stuck: {work} has taken over "
            f"{watchdog.seconds:g} seconds. If that is normal here, raise --stuck-after."
        )

    def close(self) -> None:
        for thread in (self._launcher, self._wait_threads):
            thread.close()
