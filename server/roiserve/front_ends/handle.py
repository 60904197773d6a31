"""One front end, as the scheduler's process sees it: a child, its jobs and its versions."""

import asyncio
import mmap
import os
import socket
import subprocess
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from roiserve.core.errors import Refusal
from roiserve.core.jobs import JobResult
from roiserve.front_ends import messages
from roiserve.front_ends.arena import create_arena
from roiserve.front_ends.channel import Channel
from roiserve.scheduler.scheduler import DeviceScheduler
from roiserve.scheduler.served_model import QueuedJob
from roiserve.service.shared_counters import SharedCounters

_SPARE_ARENA_BYTES = 256 << 20
_POLL_SECONDS = 0.01


class FrontEndHandle:
    """Starts a front end's process, and runs its jobs until that ends."""

    def __init__(
        self,
        command: Sequence[str],
        start: messages.Start,
        scheduler: DeviceScheduler,
        counters: SharedCounters,
    ) -> None:
        """Adds a socket's descriptor to the command, and a new arena to `start`."""
        self.number, self._scheduler, self._counters = start.number, scheduler, counters
        self.opened = asyncio.Future[dict[str, str] | Exception]()
        self.metrics = b""
        self.has_reported = asyncio.Event()
        self._jobs: dict[int, QueuedJob] = {}
        self._leases: dict[tuple[str, int], ExitStack] = {}
        self._disconnected = asyncio.Event()
        self._channel = Channel(self._receive, on_lost=self._disconnected.set)

        # Admission bounds the images, and twice their bytes allows for gaps between them.
        queued_bytes = max(start.limits.bytes, start.limits.bytes_of_all_models or 0)
        arena = create_arena(2 * queued_bytes + _SPARE_ARENA_BYTES)
        self._socket, child_socket = socket.socketpair()
        try:
            self._arena = mmap.mmap(arena, 0)
            self.process = subprocess.Popen(
                [*command, str(child_socket.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=(child_socket.fileno(), arena, counters.descriptor),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        finally:
            child_socket.close()
            os.close(arena)
        self.send(start._replace(arena=arena))
        self.send_state()

    @property
    def is_open(self) -> bool:
        return self.opened.done() and not isinstance(self.opened.result(), Exception)

    async def run(self) -> int:
        """Waits for the process to end, frees all that it held, and returns its status."""
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self._channel, sock=self._socket)
        await self._disconnected.wait()
        while (status := self.process.poll()) is None:
            self.process.kill()
            await asyncio.sleep(_POLL_SECONDS)
        for job in list(self._jobs.values()):
            self._scheduler.cancel_job(job)
        while self._leases:
            self._leases.popitem()[1].close()
        self._counters.clear(self.number)
        self.has_reported.set()
        del self._channel, self._arena  # the memory goes with the last job that an engine has
        return status

    def send(self, message: object) -> None:
        if not self._disconnected.is_set():
            self._channel.send(message)

    def send_state(self) -> None:
        if self._disconnected.is_set():
            return
        scheduler = self._scheduler
        versions = list(map(scheduler.version, scheduler.model_names))
        for version in versions:
            self._counters.give_slot(version.name)
            if (key := (version.name, version.number)) not in self._leases:
                self._leases[key] = ExitStack()
                self._leases[key].enter_context(scheduler.lease_version(version.name))
        slots = {name: self._counters.slots[name] for name in scheduler.model_names}
        default, broken = scheduler.default_model, scheduler.broken_model_names
        is_ready, failure = scheduler.health.is_ready(), scheduler.health.failure
        self.send(messages.State(versions, default, broken, slots, is_ready, failure))

    def request_metrics(self) -> None:
        if not self._disconnected.is_set():
            self.has_reported.clear()
            self.send(messages.ReportMetrics())

    def _receive(self, received: list[Any]) -> None:
        models = set()
        for message in received:
            match message:
                case messages.SubmitJob():
                    if message.model not in models:
                        models.add(message.model)
                        self._publish_estimate(message.model)
                    job = self._scheduler.add(message.unpack(self._arena))
                    self._jobs[message.number] = job
                    job.result.add_done_callback(partial(self._send_result, message.number))
                case messages.CancelJob() if message.number in self._jobs:
                    self._scheduler.cancel_job(self._jobs[message.number])
                case messages.ReleaseVersion(model, version):
                    self._leases.pop((model, version)).close()
                case messages.Metrics():
                    self.metrics = message.families
                    self.has_reported.set()
                case messages.Opened(outcome):
                    self.opened.set_result(outcome)
        if models:
            self._scheduler.dispatch()

    def _publish_estimate(self, model: str) -> None:
        """Shares the model's seconds per image with the front ends.

        Jobs keep coming while the estimate refuses others, so it never stays out of date.
        """
        self._counters.set_seconds_per_image(model, self._scheduler.seconds_per_image(model))

    def _send_result(self, number: int, result: asyncio.Future[JobResult]) -> None:
        del self._jobs[number]
        if result.cancelled():
            self.send(messages.Failed(number, TimeoutError()))
        elif (error := result.exception()) is None:
            self.send(messages.Done.pack(number, result.result()))
        elif isinstance(error, Refusal | TimeoutError):
            self.send(messages.Failed(number, error))
        else:  # the front end logs it, with the request's id, and need not know its class
            cause = "".join(traceback.format_exception(error))
            self.send(
                messages.Failed(number, RuntimeError(f"in the scheduler's process:\n{cause}"))
            )
