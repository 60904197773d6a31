"""Wires the scheduler, the service and the ports together, and runs them until a signal."""

import asyncio
import logging
import signal
from asyncio import FIRST_COMPLETED
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple, Self

from prometheus_client import CollectorRegistry

from roiserve.api.http.metrics_server import serve_metrics
from roiserve.api.origins import OriginPolicy, parse_origin
from roiserve.api.ports import PortSettings, host_and_port, resolve_host
from roiserve.api.security import Tokens, load_tls
from roiserve.api.server import serve_api
from roiserve.api.watchdog import watch_port
from roiserve.core.errors import RoiserveError
from roiserve.engines.hardware import choose_devices, set_gpu_memory_limit
from roiserve.engines.model_sources import named_source, sources_in
from roiserve.engines.plan import PlanOptions
from roiserve.front_ends.supervisor import Supervisor
from roiserve.scheduler.scheduler import DeviceScheduler
from roiserve.scheduler.served_model import FindSources, ModelSource
from roiserve.service.admission import Limits
from roiserve.service.service import Service
from roiserve.settings import Settings
from roiserve.system.resources import cores, memory_bytes
from roiserve_client import Error

_log = logging.getLogger(__name__)
_QUEUE_BYTES = 1 << 30
_DEFAULT_MODEL = "rfcn-voc"
_MIN_CORES_FOR_FRONT_ENDS, _MAX_DEFAULT_FRONT_ENDS = 4, 8


class Addresses(NamedTuple):
    """Where the open ports are."""

    grpc: str
    metrics: str
    http: str | None


def load_port_settings(settings: Settings) -> PortSettings:
    """The ports' settings, with their files read and checked."""
    tls = load_tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    tokens = Tokens(settings.token_file) if settings.token_file else None
    is_loopback = ip_address(resolve_host(settings.host)).is_loopback
    if tokens and not tls and not is_loopback:
        _log.warning("warning: without --tls-cert, tokens cross the network in the clear")
    if settings.http_port and settings.http_port in (settings.port, settings.metrics_port):
        raise RoiserveError("--http-port must differ from --port and --metrics-port")
    allowed = tuple(map(parse_origin, settings.allow_origin or ()))
    return PortSettings(
        host=settings.host,
        port=settings.port,
        metrics_port=settings.metrics_port,
        http_port=settings.http_port,
        tls=tls,
        tokens=tokens,
        origins=OriginPolicy(
            allowed, settings.host.lower(), checks_host=is_loopback and not tokens
        ),
        max_connection_age_seconds=settings.max_connection_age,
    )


def default_front_ends(device_type: str, cores: int) -> int:
    """A CPU's cores are better spent on the model. A GPU needs about half of them to feed it."""
    if device_type != "cuda" or cores < _MIN_CORES_FOR_FRONT_ENDS:
        return 0
    return min(cores // 2, _MAX_DEFAULT_FRONT_ENDS)


class App:
    """A scheduler, and the service in front of it. Several can share a process."""

    def __init__(
        self,
        sources: Sequence[ModelSource],
        devices: Sequence[str],
        limits: Limits,
        stuck_seconds: float,
        find_sources: FindSources = tuple,
        front_ends: int = 0,
        front_end_command: Sequence[str] = (),
    ) -> None:
        """With `front_ends`, the services are in that many processes of the command."""
        registry = CollectorRegistry()
        self.scheduler = DeviceScheduler(sources, devices, stuck_seconds, registry, find_sources)
        self.front_ends: Supervisor | None = None
        if front_ends:
            self.front_ends = Supervisor(
                front_ends, front_end_command, self.scheduler, limits, registry
            )
        else:
            self.service = Service(self.scheduler, limits, registry)

    @classmethod
    def from_settings(cls, settings: Settings, front_end_command: Sequence[str] = ()) -> Self:
        """Without a command for the front ends, it is always one process."""
        devices = choose_devices(settings.device)
        if settings.cuda_jpeg and len(devices) > 1:  # torchvision leaks a decoder at each change
            raise RoiserveError("--cuda-jpeg works with one GPU; run a server for each")
        if settings.max_gpu_mib:
            set_gpu_memory_limit(devices, settings.max_gpu_mib)
        options = PlanOptions(
            engine=settings.engine.value,
            precision=settings.precision.value,
            batch_size=settings.max_batch_size,
            graphs=settings.cuda_graphs,
            fusion=settings.cuda_fusion,
            jpeg=settings.cuda_jpeg,
        )
        names = settings.models or ([] if settings.model_dir else [_DEFAULT_MODEL])
        sources = [named_source(name, options) for name in names]
        find_sources: FindSources = tuple
        if settings.model_dir:
            find_sources = partial(sources_in, settings.model_dir, options)
        if settings.max_queue_mib:
            limits = Limits(settings.max_queue, settings.max_queue_mib << 20)
        else:
            limits = Limits(settings.max_queue, _QUEUE_BYTES, memory_bytes() // 4)
        front_ends = settings.front_ends
        if front_ends is None:
            front_ends = default_front_ends(devices[0].type, cores()) if front_end_command else 0
        return cls(
            sources,
            list(map(str, devices)),
            limits,
            settings.stuck_after,
            find_sources,
            front_ends,
            front_end_command,
        )

    def close(self) -> None:
        if not self.front_ends:
            self.service.close()
        self.scheduler.close()

    @asynccontextmanager
    async def listening(
        self, settings: PortSettings
    ) -> AsyncIterator[Callable[[], Awaitable[Addresses]]]:
        """Opens the metrics port, and yields what opens the others. Leaving drains them.

        Open them once the models have loaded, since many balancers take an open port for ready.
        """
        settings = replace(settings, host=resolve_host(settings.host))
        health, front_ends = self.scheduler.health, self.front_ends
        registry = (front_ends or self.service).registry
        with (
            closing(self),
            serve_metrics(registry, health, settings) as port,
        ):
            metrics_url = f"http://{host_and_port(settings.host, port)}/metrics"
            watchdogs: list[asyncio.Task[None]] = []

            async def open_all() -> Addresses:
                if front_ends:
                    await front_ends.wait_until_started()
                health.set_listening(True)
                opened = await open_ports()
                watchdogs.extend(
                    asyncio.create_task(watch_port(address, health)) for address in opened.values()
                )
                return Addresses(opened["grpc"], metrics_url, opened.get("http"))

            ports = (
                front_ends.serve_api(settings) if front_ends else serve_api(self.service, settings)
            )
            async with ports as open_ports:
                try:
                    yield open_all
                finally:
                    for watchdog in watchdogs:
                        watchdog.cancel()

    async def serve(
        self, settings: Settings, port_settings: PortSettings, announce: Callable[[Addresses], None]
    ) -> None:
        """Serves until SIGTERM or SIGINT. Raises if a model cannot be loaded, or a device fails."""
        stop, sighup = _catch_signals()
        health, model_manager = self.scheduler.health, self.scheduler.model_manager

        async def load_and_serve() -> None:
            await model_manager.load()
            announce(await open_ports())
            watching = [model_manager.watch()] if settings.watch else []
            await asyncio.gather(self._reload_on_sighup(sighup, port_settings.tokens), *watching)

        async with self.listening(port_settings) as open_ports:
            serving = asyncio.create_task(load_and_serve())
            endings = [asyncio.create_task(event.wait()) for event in (stop, health.failed)]
            ended, others = await asyncio.wait([serving, *endings], return_when=FIRST_COMPLETED)
            for task in others:
                task.cancel()
            if serving in ended:
                serving.result()  # it ends only by raising
            if health.is_ready():
                in_flight = (self.front_ends or self.service).in_flight
                _log.info("Stopping, with %d requests to finish", in_flight)
                health.set_listening(False)
                await asyncio.sleep(settings.drain_delay)
        if health.failure:
            raise health.failure

    async def _reload_on_sighup(self, sighup: asyncio.Event, tokens: Tokens | None) -> None:
        """Hot reload of the tokens and the models, at each SIGHUP."""
        while await sighup.wait():
            sighup.clear()
            try:
                if tokens:
                    tokens.reload()
                if tokens and self.front_ends:
                    self.front_ends.send_tokens(tokens)
            except Error as error:
                _log.error("The tokens stay as they were: %s", error)
            await self.scheduler.model_manager.reload()


def _catch_signals() -> tuple[asyncio.Event, asyncio.Event]:
    """The events that are set by SIGTERM or SIGINT, and by SIGHUP."""
    stop, sighup, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()

    def interrupt() -> None:
        stop.set()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGHUP, sighup.set)
    return stop, sighup
