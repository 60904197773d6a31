"""The memory that messages on their way in can take: python -m benchmarks.uploads --help

Each case gets a new server, at its default limits. A small call is made ten times a second beside
the load, from another process.
"""

import asyncio
import io
import itertools
import multiprocessing
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import grpc
import numpy as np
import typer
from PIL import Image

from benchmarks.server import Server
from roiserve_client import Client, Error
from roiserve_common.proto import SERVICE, messages
from testing import http_client
from testing.relay import Link, relay

_HOLD_SECONDS = 20


class _Target(NamedTuple):
    address: str
    http_url: str


_Case = Callable[[_Target], Coroutine[Any, Any, list[str]]]


def _file(width: int, height: int, format: str) -> bytes:
    Image.new("RGB", (width, height), "grey").save(file := io.BytesIO(), format)
    return file.getvalue()


def _connection(address: str) -> grpc.aio.Channel:
    """A channel that shares its connection with no other."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.aio.insecure_channel(address, options)


async def _detect(channel: grpc.aio.Channel, request: bytes) -> str:
    detect: Any = channel.unary_unary(f"/{SERVICE}/Detect")
    return str((await detect(request).code()).name)


async def _post(address: str, image: bytes) -> str:
    try:
        await http_client.detect(f"http://{address}", image)
    except Error as error:
        return error.code.name
    return "OK"


async def _within(seconds: float, calls: Iterable[Awaitable[str]]) -> list[str]:
    tasks = list(map(asyncio.ensure_future, calls))
    for _ in range(100):  # a client takes many seconds to copy its messages, which must not count
        await asyncio.sleep(0.02)
    finished, waiting = await asyncio.wait(tasks, timeout=seconds)
    for task in waiting:
        task.cancel()
    return [task.result() for task in finished] + ["still open"] * len(waiting)


async def _uploads(
    protocol: str, count: int, image: bytes, link: Link, server: _Target
) -> list[str]:
    """Each upload has a connection of its own."""
    seconds = 900 if link.stall_after_bytes > len(image) else _HOLD_SECONDS
    if protocol == "HTTP":
        async with relay(urlsplit(server.http_url).netloc, link) as address:
            return await _within(seconds, (_post(address, image) for _ in range(count)))

    async def send(address: str) -> str:
        async with _connection(address) as channel:
            await channel.channel_ready()
            await all_connected.wait()
            return await _detect(channel, request)

    all_connected = asyncio.Barrier(count)
    request = messages.DetectRequest(image=image).SerializeToString()
    if link == Link():
        return await _within(seconds, (send(server.address) for _ in range(count)))
    async with relay(server.address, link) as address:
        return await _within(seconds, (send(address) for _ in range(count)))


async def _on_one_connection(count: int, image: bytes, server: _Target) -> list[str]:
    request = messages.DetectRequest(image=image).SerializeToString()
    async with _connection(server.address) as channel:
        return await asyncio.gather(*(_detect(channel, request) for _ in range(count)))


async def _unread_streams(count: int, server: _Target) -> list[str]:
    async def send() -> str:
        async with _connection(server.address) as channel:
            stream: Any = channel.stream_stream(f"/{SERVICE}/StreamDetect")
            call = stream(itertools.repeat(frame))
            await call.code()
            return "shed"  # grpc.aio may lose the status of a call that it is writing to

    pixels = {"data": bytes(1920 * 1080 * 3), "width": 1920, "height": 1080}
    raw = messages.RawImage(**pixels, format=messages.PIXEL_FORMAT_RGB)  # type: ignore[arg-type]
    frame = messages.StreamDetectRequest(request={"raw_image": raw}).SerializeToString()
    return await _within(_HOLD_SECONDS, (send() for _ in range(count)))


def _cases() -> dict[str, _Case]:
    large, image = _file(4000, 3000, "BMP"), _file(666, 500, "BMP")  # 36 MB and 1 MB
    stalled, slow = Link(stall_after_bytes=len(large) - (1 << 20)), Link(bytes_per_second=1e5)
    cases: dict[str, _Case] = {}
    for protocol in ("gRPC", "HTTP"):
        for count in (100, 300):
            for name, link in (("stalled", stalled), ("at once", Link())):
                case = partial(_uploads, protocol, count, large, link)
                cases[f"{count} of 36 MB, {name}, {protocol}"] = case
        cases[f"200 of 1 MB, slow, {protocol}"] = partial(_uploads, protocol, 200, image, slow)
    cases["100 of 36 MB, one connection"] = partial(_on_one_connection, 100, large)
    for count in (100, 300):
        cases[f"{count} unread streams"] = partial(_unread_streams, count)
    cases["6,000 small calls"] = partial(_on_one_connection, 6000, _file(640, 480, "JPEG"))
    return cases


def _small_calls(address: str, stop: Any) -> tuple[list[float], int]:
    """The seconds that each answered call took, and how many were not answered."""
    image, seconds, failures = _file(640, 480, "JPEG"), [], 0
    with Client(address, retry_for=0) as client:
        while not stop.wait(0.1):
            started = time.monotonic()
            try:
                client.detect(image)
                seconds.append(time.monotonic() - started)
            except Error:
                failures += 1
    return seconds, failures


def _send(case: _Case, address: str, http_url: str) -> Counter[str]:
    """Runs in a process that then ends, since a client's copies of its messages can take 11 GB."""
    return Counter(asyncio.run(case(_Target(address, http_url))))


def main(
    model: Path,
    only: Annotated[str, typer.Option(help="Run the cases whose names hold this.")] = "",
    checkout: Annotated[Path | None, typer.Option(help="Another version to measure.")] = None,
) -> None:
    """MODEL should be fast, such as Yolo-Fastest."""
    print("| Load | MB added | Its calls | Small calls: median s | Longest s | Refused |")
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(1, spawning) as other_process:
        other_process.submit(_file, 1, 1, "BMP").result()  # so that it has started
        for name, case in _cases().items():
            if only not in name:
                continue
            http_port = 0 if "HTTP" in name else None
            with Server(model.absolute(), http_port=http_port, checkout=checkout) as server:
                stop = manager.Event()
                small_calls = other_process.submit(_small_calls, server.address, stop)
                time.sleep(1)
                server.forget_peak()
                before = server.megabytes()
                with ProcessPoolExecutor(1, spawning) as sender:
                    statuses = sender.submit(_send, case, server.address, server.http_url).result()
                stop.set()
                seconds, refused = small_calls.result()
                added = server.megabytes("VmHWM") - before
            timing = f"{np.median(seconds):.2f} | {max(seconds):.2f} | {refused}"
            print(f"| {name} | {added:,} | {dict(statuses)} | {timing} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
