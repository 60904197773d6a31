"""A front end's life: it serves the protocols until the scheduler's process tells it to drain."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import Any

from prometheus_client import CollectorRegistry

from roiserve.api.server import transports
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
        self._link = Channel(self._receive, on_lost=self._drain_now)
        self._started = asyncio.Event()
        self._told = asyncio.Event()  # to open, or to drain
        self._draining = asyncio.Event()

    async def serve(self, connection: socket.socket, process_hooks: ProcessHooks) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self._link, sock=connection)
        await self._started.wait()
        with closing(self._service), process_hooks(self._service):
            async with transports(self._service, self._listening) as open_ports:
                await self._told.wait()
                try:
                    if not self._draining.is_set():
                        self._link.send(messages.Opened(await open_ports()))
                except RoiserveError as error:
                    self._link.send(messages.CannotOpen(error))
                await self._draining.wait()

    def _receive(self, received: list[Any]) -> None:
        for message in received:
            match message:
                case messages.Done() | messages.Failed():
                    self._scheduler.finish(message)
                case messages.Start():
                    self._start(message)
                case messages.State():
                    self._scheduler.follow(message)
                case messages.Report() if self._is_working():
                    families = pickle.dumps(list(self._service.registry.collect()))
                    self._link.send(messages.Metrics(families))
                case messages.NewTokens() if self._listening.tokens:
                    self._listening.tokens.take_over(message.tokens)
                case messages.Open():
                    self._told.set()
                case messages.Drain():
                    self._drain_now()

    def _start(self, start: messages.Start) -> None:
        counters = SharedCounters(start.counters, start.front_ends, start.number)
        self._listening = start.listening
        self._scheduler = RemoteScheduler(self._link, Arena(start.arena), counters)
        self._service = Service(self._scheduler, start.limits, CollectorRegistry(), counters)
        self._started.set()

    def _is_working(self) -> bool:
        """If its decoders are stuck, it falls silent, and so is replaced as one that hangs."""
        health = self._service.health
        return health.is_live() or health.failure is not None

    def _drain_now(self) -> None:
        self._draining.set()
        self._told.set()
