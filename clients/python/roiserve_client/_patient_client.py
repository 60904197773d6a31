"""A client for long jobs, which waits for servers that are away or busy."""

from __future__ import annotations

import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from grpc import StatusCode

from roiserve_client._blocking_client import BlockingClient
from roiserve_client._images import ImageLike
from roiserve_client._requests import Query
from roiserve_client.results import Model, Result
from roiserve_common.errors import Error
from roiserve_common.terminal import printable

_Reply = TypeVar("_Reply")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# A server that has just restarted may not have found its models yet.
_AWAY = (StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND, StatusCode.CANCELLED)
# gRPC has one code for a full queue and for an image that will never fit.
_NO_ROOM_NOW = re.compile("try again later|send fewer at once|message has (stalled|stopped)")
_log = logging.getLogger("roiserve_client")


def is_busy(error: Error) -> bool:
    """Whether the server turned a call away only because of its load."""
    if error.code is StatusCode.RESOURCE_EXHAUSTED:
        return bool(_NO_ROOM_NOW.search(str(error)))
    return error.code is StatusCode.DEADLINE_EXCEEDED


@dataclass
class _Server:
    client: BlockingClient
    calls: int = 0
    avoided_until: float = 0.0
    is_away: bool = False


class PatientClient(BlockingClient):
    """Gives each call to the server that has the fewest, and tries again until one answers."""

    def __init__(self, clients: Sequence[BlockingClient], patience: float = math.inf) -> None:
        """`patience` is for how many seconds a call waits for a server that is away or busy."""
        self._servers = [_Server(client) for client in clients]
        self._patience = patience
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._gave_up: Error | None = None
        """Once set, it ends every later call, so that they do not each wait in turn."""

    def list_models(self, timeout: float | None = None) -> list[Model]:
        return self._call(lambda client: client.list_models(timeout))

    def close(self) -> None:
        """Also ends the calls that are waiting."""
        self._closed.set()
        for server in self._servers:
            server.client.close()

    def _detect_image(self, query: Query, image: ImageLike, timeout: float | None) -> Result:
        return self._call(lambda client: client._detect_image(query, image, timeout))

    def _call(self, call: Callable[[BlockingClient], _Reply]) -> _Reply:
        give_up_at, pause = time.monotonic() + self._patience, _FIRST_PAUSE
        while not self._gave_up:
            server = self._choose()
            try:
                reply = call(server.client)
            except Error as error:
                is_away = error.code in _AWAY
                if self._closed.is_set() or not (is_away or is_busy(error)):
                    raise
                if time.monotonic() >= give_up_at:
                    self._gave_up = error if is_away else self._gave_up
                    raise
                if is_away and server.client._is_local:  # a failed device needs a new process
                    raise
                self._avoid(server, error if is_away else None)
            else:
                server.is_away, server.avoided_until = False, 0.0
                return reply
            finally:
                with self._lock:
                    server.calls -= 1
            if self._closed.wait(pause * random.uniform(0.5, 1)):
                raise Error(StatusCode.CANCELLED, "the client has been closed")
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise Error(self._gave_up.code, str(self._gave_up))

    def _choose(self) -> _Server:
        with self._lock:
            now = time.monotonic()
            server = min(self._servers, key=lambda one: (one.avoided_until > now, one.calls))
            server.calls += 1
            return server

    def _avoid(self, server: _Server, absence: Error | None) -> None:
        """A server that refuses at once has the fewest calls, and would otherwise draw them all."""
        with self._lock:
            server.avoided_until = time.monotonic() + _LONGEST_PAUSE
            if absence and not server.is_away:
                server.is_away = True
                _log.warning("warning: waiting, since %s", printable(absence))
