"""A TCP relay on loopback that stands in for a slow, distant or stalled network."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import NamedTuple

_CHUNK_BYTES = 1 << 18


class Link(NamedTuple):
    """What happens to each connection's bytes on their way to the server."""

    stall_after_bytes: float = math.inf
    """Later bytes are lost. Replies still come back."""
    bytes_per_second: float = math.inf
    delay_seconds: float = 0
    """Each way."""


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, link: Link) -> None:
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)

    async def take() -> None:
        carried, chunk_bytes = 0, int(min(_CHUNK_BYTES, link.bytes_per_second / 10))
        with suppress(OSError):
            while chunk := await reader.read(chunk_bytes):
                if carried < link.stall_after_bytes:
                    await in_flight.put((time.monotonic() + link.delay_seconds, chunk))
                    await asyncio.sleep(len(chunk) / link.bytes_per_second)
                carried += len(chunk)
        await in_flight.put((0, b""))

    taking = asyncio.create_task(take())
    try:
        with closing(writer), suppress(OSError):
            while (due_and_chunk := await in_flight.get())[1]:
                due, chunk = due_and_chunk
                await asyncio.sleep(due - time.monotonic())
                writer.write(chunk)
                await writer.drain()
    finally:
        taking.cancel()


@asynccontextmanager
async def relay(address: str, link: Link) -> AsyncIterator[str]:
    """Yields an address, as host:port, that leads to `address` over such a link."""
    host, _, port = address.rpartition(":")
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(asyncio.create_task(connect(reader, writer)))

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        server_reader, server_writer = await asyncio.open_connection(host, int(port))
        back = Link(delay_seconds=link.delay_seconds)
        both = _carry(reader, server_writer, link), _carry(server_reader, writer, back)
        await asyncio.gather(*both)

    listener = await asyncio.start_server(accept, "127.0.0.1", 0, backlog=1024, limit=_CHUNK_BYTES)
    try:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    finally:
        listener.close()
        for connection in connections:
            connection.cancel()
        await asyncio.gather(*connections, return_exceptions=True)
