"""Estimates the bytes that gRPC holds of messages that it has not handed over yet.

gRPC tells nothing of a message until all of it has come. But the kernel counts each connection's
bytes, and we count those of the messages that we have read. The difference is shared among the
connection's open uploads.
"""

import asyncio
import math
from dataclasses import dataclass, field
from traceback import clear_frames
from typing import Any, Self
from urllib.parse import unquote

import grpc

from roiserve.api.grpc.read_throttle import WINDOW_BYTES, ReadThrottle
from roiserve.service.uploads import Upload, UploadBudget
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
    consumed_bytes: int = 0
    """Of all that have come, those that gRPC no longer holds."""
    received_bytes: int = 0
    last_message_bytes: float = math.inf

    def measure(self) -> int:
        """Brings its uploads' bytes and progress up to date. Returns the bytes that are new."""
        received = None if self.descriptor is None else bytes_received(self.descriptor, self.peer)
        if received is None:
            self.descriptor = None
            for upload in self.uploads:  # what cannot be measured is not judged
                upload.idle_ticks = 0
            return 0
        new_bytes, self.received_bytes = received - self.received_bytes, received
        held = min(max(0, received - self.consumed_bytes), MAX_IMAGE_BYTES * len(self.uploads))
        self.consumed_bytes = received - held

        # New bytes are shared equally, so an upload that has just begun is not blamed for old ones.
        before = sum(upload.bytes for upload in self.uploads)
        for upload in self.uploads:
            upload.report_received(received)
            if held >= before:
                upload.bytes += (held - before) // len(self.uploads)
            else:
                upload.bytes = upload.bytes * held // before
        return new_bytes


class UploadMeter:
    """Measures the uploads of one gRPC port."""

    def __init__(self, budget: UploadBudget) -> None:
        self.budget, self.throttle = budget, ReadThrottle()
        self.active: set[_Connection] = set()
        """The connections that have an open upload."""
        self._by_peer: dict[str, _Connection] = {}
        self._prune_at = _MIN_CONNECTIONS_TO_KEEP
        budget.on_tick.append(self._measure)

    def connection(self, peer: str) -> _Connection:
        if peer not in self._by_peer:
            if len(self._by_peer) >= self._prune_at:
                self._forget_closed_connections()
            self._by_peer[peer] = _Connection(_parse_peer(peer))
        return self._by_peer[peer]

    def _forget_closed_connections(self) -> None:
        open_peers = find_connections()
        self._by_peer = {
            name: known for name, known in self._by_peer.items() if known.peer in open_peers
        }
        self._prune_at = 2 * len(self._by_peer) + _MIN_CONNECTIONS_TO_KEEP

    def _measure(self) -> None:
        if new := [connection for connection in self.active if connection.descriptor is None]:
            known = {other.descriptor for other in self.active if other.descriptor is not None}
            descriptors = find_connections(skip=known)
            for connection in new:
                connection.descriptor = descriptors.get(connection.peer)
        self.throttle.tick(sum(connection.measure() for connection in self.active))


class GrpcUpload(Upload):
    """The upload in which one gRPC call reads its messages."""

    def __init__(self, meter: UploadMeter, context: Context, *, is_stream: bool = False) -> None:
        super().__init__(meter.budget, is_stream=is_stream)
        self._meter, self._context = meter, context
        self._connection = meter.connection(context.peer())

    async def read(self) -> bytes | None:
        """The next message, or None after the last."""
        connection, throttle = self._connection, self._meter.throttle
        try:
            if connection.last_message_bytes > WINDOW_BYTES:  # so this one may be large too
                await throttle.acquire(self)
            self.is_waiting_for_client = True
            # grpc.aio leaks the message of a read that is cancelled. This one ends with its call.
            data = await asyncio.shield(self._context.read())
        finally:
            self.is_waiting_for_client = False
            throttle.release(self)
        if not isinstance(data, bytes):
            return None
        connection.last_message_bytes = len(data)
        connection.consumed_bytes += int(len(data) * (1 + _OVERHEAD_SHARE)) + _OVERHEAD_BYTES
        self.bytes = max(0, self.bytes - len(data)) if self.is_stream else 0
        return data

    def __enter__(self) -> Self:
        self._connection.uploads.add(self)
        self._meter.active.add(self._connection)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        connection = self._connection
        connection.uploads.remove(self)
        connection.consumed_bytes += self.bytes  # gRPC drops what the call has not read
        if not connection.uploads:
            self._meter.active.remove(connection)
            if self.bytes:
                connection.measure()  # with no upload, it holds nothing, which ends any drift
        clear_frames(error[2])  # a cancellation leaves cycles, which would keep the call's bytes
        super().__exit__(*error)


def _parse_peer(peer: str) -> Peer:
    """Reads gRPC's name for a peer, such as ipv4:10.0.0.1:4000 or ipv6:%5B::1%5D:4000."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]").partition("%")[0], int(port) if port.isdecimal() else 0
