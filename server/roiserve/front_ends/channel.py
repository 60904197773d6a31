"""One end of the socket between a front end and the scheduler's process."""

import asyncio
import pickle
import struct
from collections.abc import Callable
from typing import Any, cast

_LENGTH = struct.Struct("=I")


class Channel(asyncio.Protocol):
    """Sends objects in order. Those that are sent close together share one write and one pickle.

    Both ends are this server's own processes, so they trust each other's pickles.
    """

    def __init__(self, receive: Callable[[list[Any]], None], on_lost: Callable[[], None]) -> None:
        self._receive, self._on_lost = receive, on_lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._inbox = bytearray()
        self._outbox: list[object] = []
        self._next_turn_flush: asyncio.Handle | None = None
        self._delayed_flush: asyncio.Handle | None = None

    @property
    def unsent(self) -> int:
        return len(self._outbox)

    def send(self, message: object, max_delay: float = 0) -> None:
        """Sends a message after this turn of the loop, or within `max_delay` seconds."""
        self._outbox.append(message)
        if not max_delay:
            self._next_turn_flush = self._next_turn_flush or self._loop.call_soon(self._flush)
        elif not (self._next_turn_flush or self._delayed_flush):
            self._delayed_flush = self._loop.call_later(max_delay, self._flush)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def connection_lost(self, _: Exception | None) -> None:
        self._on_lost()

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        while len(inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(inbox)[0]
            if len(inbox) < end:
                return
            messages = pickle.loads(inbox[_LENGTH.size : end])
            del inbox[:end]
            self._receive(messages)

    def _flush(self) -> None:
        if self._delayed_flush:
            self._delayed_flush.cancel()
        self._next_turn_flush = self._delayed_flush = None
        if self._transport and self._outbox:
            if not self._transport.is_closing():
                body = pickle.dumps(self._outbox, pickle.HIGHEST_PROTOCOL)
                self._transport.write(_LENGTH.pack(len(body)) + body)
            self._outbox = []
