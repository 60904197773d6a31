"""Requests that are cheap to send, and that would be costly to serve if nothing bounded them.

Each load gives what became of it, in words.
"""

import asyncio
import base64
import io
import json
import resource
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from functools import cache
from urllib.parse import urlsplit

import grpc
import numpy as np
from PIL import Image

from benchmarks.server import Server
from roiserve_client import AsyncClient, Error
from testing import costly_images, http_client

_HOLD_SECONDS = 8
_SILENT_CONNECTIONS = 1100
_CHUNK_BYTES = 1 << 20
_LARGE, _WIDE = (4000, 3000), (65_000, 1000)


@cache
def blocky_jpeg(width: int, height: int) -> bytes:
    """A JPEG of coloured blocks, which stays small at any size."""
    blocks = np.random.default_rng(0).integers(0, 255, (8, 24, 3), np.uint8)
    whole = Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)
    whole.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


async def _calls(server: Server, image: bytes, count: int, **options: object) -> str:
    async def call() -> str:
        async with AsyncClient(server.address, retry_for=0) as client:
            try:
                await client.detect(image, **options)  # type: ignore[arg-type]
            except Error as error:
                return str(error.code.name)
        return "OK"

    outcomes = Counter(await asyncio.gather(*(call() for _ in range(count))))
    return ", ".join(f"{number} {name}" for name, number in outcomes.items())


async def repeated_scans(server: Server) -> str:
    return await _calls(server, await asyncio.to_thread(costly_images.repeated_scans), 2)


async def empty_segments(server: Server) -> str:
    return await _calls(server, await asyncio.to_thread(costly_images.empty_segments), 2)


async def damaged_fax(server: Server) -> str:
    return await _calls(server, await asyncio.to_thread(costly_images.damaged_fax), 2)


@cache
def _spaced_json() -> bytes:
    text = base64.b64encode(b"abc").decode() + " "
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [text * 13_000_000]}
    return json.dumps({"inputs": [tensor]}).encode()


def build_large_inputs() -> None:
    """So that making them takes no core from a server that is being timed."""
    _spaced_json()
    blocky_jpeg(*_LARGE)
    blocky_jpeg(*_WIDE)


async def base64_with_spaces(server: Server) -> str:
    body = await asyncio.to_thread(_spaced_json)
    async with AsyncClient(server.address) as client:
        model = (await client.list_models())[0].name
    reader, writer = await http_client.connect(server.http_url)
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nhost: localhost\r\n"
    with closing(writer):
        writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode())
        for start in range(0, len(body), _CHUNK_BYTES):  # so that it is not copied whole
            writer.write(body[start : start + _CHUNK_BYTES])
            await writer.drain()
        return (await reader.readline()).decode().removeprefix("HTTP/1.1").strip()


async def packed_shape(server: Server) -> str:
    """A `ModelInferRequest` whose one input has a `shape` of 60 million numbers."""

    def field(number: int, content: bytes) -> bytes:
        length = bytes(len(content) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + b"\0"
        return bytes([number << 3 | 2]) + length + content

    message = field(5, field(3, b"\1" * 60_000_000))
    async with grpc.aio.insecure_channel(server.address) as channel:
        infer: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        try:
            await infer(message)
        except grpc.aio.AioRpcError as error:
            return str(error.code().name)
    return "OK"


async def silent_connections(server: Server) -> str:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    readers = []
    with ExitStack() as connections:
        for _ in range(_SILENT_CONNECTIONS):
            reader, writer = await http_client.connect(server.http_url)
            connections.enter_context(closing(writer))
            readers.append(asyncio.create_task(reader.read()))
        closed, still_open = await asyncio.wait(readers, timeout=60)
        for task in still_open:
            task.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
    return f"{len(closed):,} of {_SILENT_CONNECTIONS:,} closed within a minute"


async def unread_replies(server: Server) -> str:
    host = urlsplit(server.http_url).netloc
    requests = f"GET /v2/health/live HTTP/1.1\r\nhost: {host}\r\n\r\n".encode() * 1000
    _, writer = await http_client.connect(server.http_url)
    writer.transport.pause_reading()  # type: ignore[attr-defined]
    sent = 0
    with suppress(TimeoutError, ConnectionError):
        async with asyncio.timeout(_HOLD_SECONDS):
            while True:
                writer.write(requests)
                await writer.drain()
                await asyncio.sleep(0)
                sent += len(requests)
    writer.transport.abort()
    return f"took {sent / 1e6:.0f} MB"


async def long_tiled_calls(server: Server) -> str:
    image = await asyncio.to_thread(blocky_jpeg, *_LARGE)
    return await _calls(server, image, 4, tile=128, timeout=_HOLD_SECONDS)


async def wide_masks(server: Server) -> str:
    """It needs a model named masks. Its callers leave after two seconds."""
    image = await asyncio.to_thread(blocky_jpeg, *_WIDE)
    outcome = await _calls(server, image, 2, model="masks", min_score=0.05, timeout=2)
    await asyncio.sleep(_HOLD_SECONDS / 2)  # for any work that outlives them
    return outcome


LOADS_FOR_ANY_MODEL: list[Callable[[Server], Awaitable[str]]] = [
    repeated_scans,
    empty_segments,
    damaged_fax,
    base64_with_spaces,
    packed_shape,
    unread_replies,
    long_tiled_calls,
    silent_connections,
]
