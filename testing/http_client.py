"""A small client of the HTTP API, with the results and errors of `AsyncClient.detect`."""

import asyncio
import json
from contextlib import closing
from typing import Any
from urllib.parse import urlencode, urlsplit

import grpc

from roiserve_client import Box, Detection, Error, Result

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_CHUNK_BYTES = 1 << 20


async def connect(url: str) -> Connection:
    address = urlsplit(url)
    return await asyncio.open_connection(address.hostname, address.port)


async def post(connection: Connection, image: bytes, query: str = "") -> bytes:
    """The reply's body. Bare streams leave the server more of the machine than a library does."""
    reader, writer = connection
    head = f"POST /v1/detect?{query} HTTP/1.1\r\nhost: localhost\r\n"
    head += f"content-length: {len(image)}\r\n\r\n"
    writer.write(head.encode() + image[:_CHUNK_BYTES])
    for start in range(_CHUNK_BYTES, len(image), _CHUNK_BYTES):  # so that it is not copied whole
        await writer.drain()
        writer.write(image[start : start + _CHUNK_BYTES])
    headers = await reader.readuntil(b"\r\n\r\n")
    length = int(headers.partition(b"content-length:")[2].split()[0])
    return await reader.readexactly(length)


async def detect(url: str, image: bytes, **parameters: float | None) -> Result:
    """One call on a connection of its own, which cancelling closes."""
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    try:
        connection = await connect(url)
        with closing(connection[1]):
            reply: dict[str, Any] = json.loads(await post(connection, image, query))
    except (OSError, EOFError) as error:
        raise Error(grpc.StatusCode.UNAVAILABLE, repr(error)) from None
    if "error" in reply:
        raise Error(grpc.StatusCode[reply["code"]], reply["error"])
    rows = reply.pop("detections")
    detections = [Detection(row["label"], row["score"], Box(*row["box"])) for row in rows]
    return Result(detections=detections, **reply)
