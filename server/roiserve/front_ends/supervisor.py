"""Starts the front ends, replaces those that die or hang, and drains them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector

from roiserve.api.ports import PortSettings, reserve
from roiserve.api.security import Tokens
from roiserve.api.server import OpenPorts
from roiserve.core.errors import RoiserveError
from roiserve.front_ends import messages, metrics
from roiserve.front_ends.handle import FrontEndHandle
from roiserve.scheduler.scheduler import DeviceScheduler
from roiserve.scheduler.watchdog import Watchdog
from roiserve.service.admission import Limits
from roiserve.service.shared_counters import SharedCounters

_log = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 1.0
_HUNG_SECONDS = 30.0
_RESTART_SECONDS = 0.5
_SCRAPE_SECONDS = 1.0


class Supervisor:
    """The front ends of one scheduler. They share its ports, and the kernel balances the load."""

    def __init__(
        self,
        count: int,
        command: Sequence[str],
        scheduler: DeviceScheduler,
        limits: Limits,
        own_metrics: CollectorRegistry,
    ) -> None:
        """`command` runs a `FrontEndProcess`. `own_metrics` are those of this process."""
        self._command, self._scheduler, self._limits = command, scheduler, limits
        self._counters = SharedCounters.create(count)
        self._handles: dict[int, FrontEndHandle] = {}
        self._watchdog = Watchdog(_HUNG_SECONDS)
        self._is_open = self._is_draining = False
        self._metrics_of_exited: list[Metric] = []

        self._own_metrics = own_metrics
        ProcessCollector(registry=own_metrics)
        self._restarts = Counter(
            "roiserve_front_end_restarts", "Front ends that were replaced.", registry=own_metrics
        )
        open_now = Gauge("roiserve_front_ends", "Those that take calls.", registry=own_metrics)
        open_now.set_function(self._count_open)
        self.registry = CollectorRegistry(support_collectors_without_names=True)
        self.registry.register(self)

    @property
    def in_flight(self) -> int:
        return self._counters.total_requests()

    @asynccontextmanager
    async def serve_api(self, settings: PortSettings) -> AsyncIterator[OpenPorts]:
        """Starts the processes, and yields what opens their ports. Leaving drains them."""
        self._loop = asyncio.get_running_loop()
        with ExitStack() as reservations:

            def reserve_port(port: int, flag: str) -> int:
                held = reservations.enter_context(reserve(settings.host, port, flag))
                return int(held.getsockname()[1])

            settings = replace(
                settings, port=reserve_port(settings.port, "--port"), uses_reuseport=True
            )
            if settings.http_port is not None:
                settings = replace(
                    settings, http_port=reserve_port(settings.http_port, "--http-port")
                )
            self._settings = settings
            self._scheduler.health.subscribers.append(self._send_state)
            handles = list(map(self._start, range(self._counters.front_ends)))
            supervision = asyncio.gather(*map(self._supervise, handles))
            try:
                yield self._open
            finally:
                self._is_draining = True
                self._scheduler.health.set_listening(False)
                self._broadcast(messages.Drain())
                await supervision

    async def wait_until_started(self) -> None:
        """Waits until each process has answered once, or has ended."""
        for handle in list(self._handles.values()):
            await handle.has_reported.wait()

    def send_tokens(self, tokens: Tokens) -> None:
        self._broadcast(messages.NewTokens(tokens.digests))

    def collect(self) -> Iterable[Metric]:
        """Every process's metrics. A scrape's thread calls this."""
        families = asyncio.run_coroutine_threadsafe(self._gather_metrics(), self._loop)
        return families.result(10 * _SCRAPE_SECONDS)

    async def _open(self) -> dict[str, str]:
        self._is_open = True
        self._broadcast(messages.Open())
        addresses = {}
        for opened in [handle.opened for handle in self._handles.values()]:
            if isinstance(outcome := await asyncio.shield(opened), Exception):
                raise outcome
            addresses = outcome
        return addresses

    def _start(self, number: int) -> FrontEndHandle:
        counters = self._counters
        start = messages.Start(
            number, counters.front_ends, self._limits, self._settings, counters.descriptor, arena=-1
        )
        handle = self._handles[number] = FrontEndHandle(
            self._command, start, self._scheduler, counters
        )
        if self._is_open:
            handle.send(messages.Open())
            handle.opened.add_done_callback(lambda _: self._check_replacement(handle))
        return handle

    def _check_replacement(self, handle: FrontEndHandle) -> None:
        """Ends one that cannot open its ports, as with changed TLS files, to try another."""
        if not handle.is_open and handle.process.poll() is None:
            _log.error("A front end cannot take calls: %s", handle.opened.result())
            handle.process.kill()
        self._update_health()

    def _count_open(self) -> int:
        return sum(handle.is_open for handle in self._handles.values())

    def _update_health(self) -> None:
        if self._is_open:
            self._scheduler.health.set_has_front_ends(self._count_open() > 0)

    async def _supervise(self, handle: FrontEndHandle) -> None:
        """Replaces a front end each time that it ends, until the server drains."""
        while True:
            hang_check = asyncio.create_task(self._kill_if_hung(handle))
            status = await handle.run()
            hang_check.cancel()
            number = handle.number
            del self._handles[number]
            self._metrics_of_exited = metrics.sum_families(
                [*self._metrics_of_exited, *metrics.cumulative(metrics.unpickle(handle.metrics))]
            )
            if self._is_draining:
                return
            exit_report = f"front end {number} ended with status {status}"
            if not handle.opened.done():
                handle.opened.set_result(RoiserveError(f"{exit_report} before it took any calls"))
            _log.error("Replacing a process, since %s", exit_report)
            self._restarts.inc()
            self._update_health()
            while number not in self._handles:
                await asyncio.sleep(_RESTART_SECONDS)
                if self._is_draining:
                    return
                try:
                    handle = self._start(number)
                except OSError as error:
                    _log.error("Cannot start a front end: %s", error)

    async def _kill_if_hung(self, handle: FrontEndHandle) -> None:
        """Asks for its metrics each second, which also keeps them for when it dies."""
        with suppress(TimeoutError):
            while True:
                handle.request_metrics()
                await self._watchdog.watch(handle.has_reported.wait())
                await asyncio.sleep(_HEARTBEAT_SECONDS)
        _log.error(
            "Ending front end %d, which has not answered for %d s", handle.number, _HUNG_SECONDS
        )
        handle.process.kill()

    async def _gather_metrics(self) -> list[Metric]:
        """A front end that is too busy to answer is counted as it last reported."""
        for handle in self._handles.values():
            handle.request_metrics()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SCRAPE_SECONDS):
                for handle in list(self._handles.values()):
                    await handle.has_reported.wait()
        models = self._scheduler.models
        metrics.drop_removed_models(self._metrics_of_exited, models)
        families = [*self._own_metrics.collect(), *self._metrics_of_exited]
        for handle in self._handles.values():
            families += metrics.unpickle(handle.metrics)
        totals = metrics.sum_families(families)
        in_engine = {name: model.images_in_engine for name, model in models.items()}
        metrics.subtract_running_from_queue_depth(totals, in_engine)
        return totals

    def _send_state(self) -> None:
        for handle in self._handles.values():
            handle.send_state()

    def _broadcast(self, message: object) -> None:
        for handle in self._handles.values():
            handle.send(message)
