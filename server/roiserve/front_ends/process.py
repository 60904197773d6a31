"""A front end's process. It serves the protocols until the scheduler's tells it to drain."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import Any

from prometheus_client import CollectorRegistry

from roiserve.api.server import serve_api
from roiserve.core.errors import RoiserveError
from roiserve.front_ends import messages
from roiserve.front_ends.arena import Arena
from roiserve.front_ends.channel import Channel
from roiserve.front_ends.remote_scheduler import RemoteScheduler
from roiserve.service.service import Service
from roiserve.service.shared_counters import SharedCounters

ProcessHooks = Callable[[Service], AbstractContextManager[object]]
"""Adds to a service what belongs to its whole process, such as tracing."""


class FrontEndProcess:
    """Makes a service when the first message comes, and then does as the messages say."""

    def __init__(self) -> None:
        self._channel = Channel(self._receive, on_lost=self._drain)
        self._started = asyncio.Event()
        self._open_or_drain = asyncio.Event()
        self._draining = asyncio.Event()

    async def serve(self, connection: socket.socket, process_hooks: ProcessHooks) -> None:
        await asyncio.get_running_loop().create_unix_connection(
            lambda: self._channel, sock=connection
        )
        await self._started.wait()
        with closing(self._service), process_hooks(self._service):
            async with serve_api(self._service, self._port_settings) as open_ports:
                await self._open_or_drain.wait()
                try:
                    if not self._draining.is_set():
                        self._channel.send(messages.Opened(await open_ports()))
                except RoiserveError as error:
                    self._channel.send(messages.Opened(error))
                await self._draining.wait()

    def _receive(self, received: list[Any]) -> None:
        for message in received:
            match message:
                case messages.Done() | messages.Failed():
                    self._scheduler.finish(message)
                case messages.Start():
                    self._start(message)
                case messages.State():
                    self._scheduler.apply_state(message)
                case messages.ReportMetrics() if self._should_send_heartbeat():
                    families = pickle.dumps(list(self._service.registry.collect()))
                    self._channel.send(messages.Metrics(families))
                case messages.NewTokens() if self._port_settings.tokens:
                    self._port_settings.tokens.digests = message.digests
                case messages.Open():
                    self._open_or_drain.set()
                case messages.Drain():
                    self._drain()

    def _start(self, start: messages.Start) -> None:
        counters = SharedCounters(start.counters, start.front_ends, start.number)
        self._port_settings = start.port_settings
        self._scheduler = RemoteScheduler(self._channel, Arena(start.arena), counters)
        self._service = Service(self._scheduler, start.limits, CollectorRegistry(), counters)
        self._started.set()

    def _should_send_heartbeat(self) -> bool:
        """If its decoders are stuck, it falls silent, and so is replaced as one that hangs."""
        health = self._service.health
        return health.is_live() or health.failure is not None

    def _drain(self) -> None:
        self._draining.set()
        self._open_or_drain.set()
