"""A client's connections. It has one, unless it is busy and its server has several front ends."""

import secrets
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from roiserve_common.proto import SERVICE, messages
from roiserve_common.protocol import CALLER_HEADER

_MAX_CHANNELS_PER_FRONT_END = 8  # the kernel deals connections at random


class Channel:
    """One gRPC channel, and the API's methods on it."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.detect = _method(channel.unary_unary, "Detect")
        self.batch_detect = _method(channel.unary_unary, "BatchDetect")
        self.stream_detect = _method(channel.stream_stream, "StreamDetect")
        self.list_models = _method(channel.unary_unary, "ListModels")
        self.front_end: object = self
        """The number of the front end that answered last. Until one has, it counts as a new one."""


class ChannelPool:
    """Gives each call the channel whose front end has the fewest of this client's calls."""

    def __init__(self, connect: Callable[[bool], Any]) -> None:
        """`connect` makes a channel, with a connection of its own if it is given True."""
        self._connect = connect
        self.first = Channel(connect(False))
        self.headers: tuple[tuple[str, str], ...] = ()
        """Once there are several connections, this names them as one caller."""
        self._channels = deque([self.first])
        self._calls = Counter[object]()
        self._front_ends = 1
        self._lock = threading.RLock()  # the collector may close a stream while it is held

    @contextmanager
    def least_busy(self) -> Iterator[Channel]:
        with self._lock:
            channel = self._choose()
            front_end = channel.front_end
            self._calls[front_end] += 1
        try:
            yield channel
        finally:
            with self._lock:
                self._calls[front_end] -= 1

    def learn(self, channel: Channel, reply: object) -> None:
        """Notes which front end a reply came from, if it says."""
        if isinstance(reply, messages.BatchDetectResponse) and reply.results:
            reply = reply.results[0].response
        elif isinstance(reply, messages.StreamDetectResponse):
            reply = reply.result.response
        if isinstance(reply, messages.DetectResponse) and reply.front_ends > 1:
            channel.front_end, self._front_ends = reply.front_end, reply.front_ends

    def closing(self) -> list[Any]:
        """The channels to close. No more are opened after this."""
        with self._lock:
            self._connect = lambda _: self.first.channel
            return [channel.channel for channel in self._channels]

    def _choose(self) -> Channel:
        channels = self._channels
        if self._front_ends == 1:
            return self.first
        channels.rotate()  # so that each is used, and is known to have moved if it has
        best = min(channels, key=lambda channel: self._calls[channel.front_end])
        is_one_missing = len({channel.front_end for channel in channels}) < self._front_ends
        may_add = len(channels) < _MAX_CHANNELS_PER_FRONT_END * self._front_ends
        if self._calls[best.front_end] and is_one_missing and may_add:
            self.headers = self.headers or ((CALLER_HEADER, secrets.token_hex(8)),)
            channels.append(best := Channel(self._connect(True)))
        return best


def _method(kind: Any, name: str) -> Any:
    request, response = (getattr(messages, name + part) for part in ("Request", "Response"))
    return kind(f"/{SERVICE}/{name}", request.SerializeToString, response.FromString)
