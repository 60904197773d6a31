"""Estimates the bytes that gRPC holds of messages that it has not handed over yet.

gRPC tells nothing of a message until all of it has come. But the kernel counts each connection's
bytes, and we count those of the messages that we have read. The difference is shared among the
connection's open uploads.
"""

import asyncio
import math
from dataclasses import dataclass, field
from traceback import clear_frames
from typing import Any
from urllib.parse import unquote

import grpc

from roiserve.api.grpc.read_throttle import WINDOW_BYTES, ReadThrottle
from roiserve.service.uploads import PROGRESS_BYTES, Upload, UploadBudget
from roiserve.system.sockets import Peer, bytes_received, find_connections
from roiserve_common.limits import MAX_IMAGE_BYTES

Context = grpc.aio.ServicerContext[Any, Any]
# A little more than what headers, HTTP/2's frames and TLS's records add to a message.
_OVERHEAD_BYTES, _OVERHEAD_SHARE = 512, 1 / 256
_MIN_CONNECTIONS_TO_KEEP = 256


@dataclass(eq=False)
class _Connection:
    peer: Peer
    uploads: set[Upload] = field(default_factory=set)
    descriptor: int | None = None
    accounted_bytes: int = 0
    """Of all that have come, those that gRPC no longer holds."""
    received_bytes: int = 0
    bytes_at_last_progress: int = 0
    last_message_bytes: float = math.inf

    def measure(self) -> int:
        """Brings its uploads' bytes and progress up to date. Returns the bytes that are new."""
        received = None if self.descriptor is None else bytes_received(self.descriptor, self.peer)
        if received is None or received >= self.bytes_at_last_progress + PROGRESS_BYTES:
            self.bytes_at_last_progress = received or 0
            for upload in self.uploads:
                upload.quiet_ticks = 0
        if received is None:
            self.descriptor = None
            return 0
        new_bytes, self.received_bytes = received - self.received_bytes, received
        held = min(max(0, received - self.accounted_bytes), MAX_IMAGE_BYTES * len(self.uploads))
        self.accounted_bytes = received - held

        # New bytes are shared equally, so an upload that has just begun is not blamed for old ones.
        before = sum(upload.bytes for upload in self.uploads)
        for upload in self.uploads:
            if held >= before:
                upload.bytes += (held - before) // len(self.uploads)
            else:
                upload.bytes = upload.bytes * held // before
        return new_bytes


class Inbox:
    """A `with` block in which one call reads its messages, as an upload that may be shed."""

    __slots__ = ("_connection", "_context", "_meter", "_upload")

    def __init__(
        self, meter: "Meter", connection: _Connection, context: Context, upload: Upload
    ) -> None:
        self._meter, self._connection = meter, connection
        self._context, self._upload = context, upload

    async def read(self) -> bytes | None:
        """The next message, or None after the last."""
        upload, connection = self._upload, self._connection
        is_likely_small = connection.last_message_bytes <= WINDOW_BYTES
        upload.is_awaited = False
        try:
            if not is_likely_small:
                await self._meter.throttle.enter(upload)
            upload.is_awaited = True
            # grpc.aio leaks the message of a read that is cancelled. This one ends with its call.
            data = await asyncio.shield(self._context.read())
        finally:
            upload.is_awaited = False
            if not is_likely_small:
                self._meter.throttle.leave(upload)
        if not isinstance(data, bytes):
            return None
        connection.last_message_bytes = len(data)
        connection.accounted_bytes += int(len(data) * (1 + _OVERHEAD_SHARE)) + _OVERHEAD_BYTES
        upload.bytes = max(0, upload.bytes - len(data)) if upload.is_stream else 0
        return data

    def __enter__(self) -> "Inbox":
        self._upload.__enter__()
        self._connection.uploads.add(self._upload)
        self._meter.busy.add(self._connection)
        return self

    def __exit__(self, *error: Any) -> None:
        connection = self._connection
        connection.uploads.remove(self._upload)
        connection.accounted_bytes += self._upload.bytes  # gRPC drops what the call has not read
        if not connection.uploads:
            self._meter.busy.remove(connection)
            if self._upload.bytes:
                connection.measure()  # with no upload, it holds nothing, which ends any drift
        clear_frames(error[2])  # a cancellation leaves cycles, which would keep the call's bytes
        self._upload.__exit__(*error)


class Meter:
    """Measures the uploads of one gRPC port."""

    def __init__(self, uploads: UploadBudget) -> None:
        self.busy: set[_Connection] = set()
        """The connections that have an open upload."""
        self.throttle = ReadThrottle()
        self._uploads = uploads
        self._by_peer: dict[str, _Connection] = {}
        self._prune_at = _MIN_CONNECTIONS_TO_KEEP
        uploads.on_tick.append(self._measure)

    def inbox(self, context: Context, peer: str, *, is_stream: bool = False) -> Inbox:
        """`peer` is the context's."""
        connection = self._by_peer.get(peer) or self._add(peer)
        return Inbox(self, connection, context, self._uploads.open(is_stream=is_stream))

    def _add(self, peer: str) -> _Connection:
        if len(self._by_peer) >= self._prune_at:
            still_open = find_connections()
            self._by_peer = {
                key: one for key, one in self._by_peer.items() if one.peer in still_open
            }
            self._prune_at = 2 * len(self._by_peer) + _MIN_CONNECTIONS_TO_KEEP
        connection = self._by_peer[peer] = _Connection(_parse_peer(peer))
        return connection

    def _measure(self) -> None:
        if unplaced := [one for one in self.busy if one.descriptor is None]:
            known = {one.descriptor for one in self.busy if one.descriptor is not None}
            found = find_connections(skip=known)
            for connection in unplaced:
                connection.descriptor = found.get(connection.peer)
        self.throttle.tick(sum(connection.measure() for connection in self.busy))


def _parse_peer(peer: str) -> Peer:
    """Reads gRPC's name for a peer, such as ipv4:10.0.0.1:4000 or ipv6:%5B::1%5D:4000."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]").partition("%")[0], int(port) if port.isdecimal() else 0
