"""Calls per second with a model that costs nothing: python -m benchmarks.front_end

This is the most that a GPU could be given. With `serve` first, it is that server.
"""

import asyncio
import io
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import grpc
import numpy as np
import torch
import typer
from PIL import Image

from benchmarks.server import Server
from roiserve.cli import main as command
from roiserve.core.images import DecodedImage
from roiserve.core.instances import Instances
from roiserve.engines.engine import BatchResult, Engine, WaitFn
from roiserve.engines.plan import Plan
from roiserve.store.folder import open_folder
from roiserve_client import AsyncClient
from roiserve_common.proto import SERVICE, messages
from testing import http_client


class _FreeEngine(Engine):
    digest = "0" * 64

    def __init__(self, model: str, *_: object) -> None:
        folder = open_folder(model)
        super().__init__(folder.name, folder.spec, torch.device("cpu"), Plan(batch_size=16))
        boxes, scores = np.array([[1, 2, 30, 40]] * 3, np.float32), np.full(3, 0.9, np.float32)
        self._instances = Instances(boxes, scores, np.arange(3), self.spec.labels)

    def _start(self, images: Sequence[DecodedImage]) -> WaitFn:
        return lambda: BatchResult([self._instances] * len(images), {})


_Load = Callable[[Server, bytes, int, float], Awaitable[int]]


async def _grpc_calls(server: Server, image: bytes, callers: int, ends: float) -> int:
    async def caller() -> int:
        count = 0
        while time.monotonic() < ends:
            count += bool(await detect(request))
        return count

    request = messages.DetectRequest(image=image).SerializeToString()
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(server.address, options) as channel:
        detect = channel.unary_unary(f"/{SERVICE}/Detect")  # type: ignore[var-annotated]
        return sum(await asyncio.gather(*(caller() for _ in range(callers))))


async def _client_calls(server: Server, image: bytes, callers: int, ends: float) -> int:
    """Through our own client, which opens a connection to each front end."""

    async def caller() -> int:
        count = 0
        while time.monotonic() < ends:
            count += bool(await client.detect(image))
        return count

    async with AsyncClient(server.address) as client:
        return sum(await asyncio.gather(*(caller() for _ in range(callers))))


async def _http_calls(server: Server, image: bytes, callers: int, ends: float) -> int:
    async def caller() -> int:
        count, connection = 0, await http_client.connect(server.http_url)
        with closing(connection[1]):
            while time.monotonic() < ends:
                count += b"detections" in await http_client.post(connection, image)
        return count

    return sum(await asyncio.gather(*(caller() for _ in range(callers))))


async def _measure(
    server: Server, load: _Load, image: bytes, callers: int, seconds: float
) -> tuple[float, float, float]:
    """Calls per second, and CPU milliseconds per call: of all processes, and of the scheduler's."""
    before, started = server.cpu_seconds(), time.monotonic()
    count = await load(server, image, callers, started + seconds)
    rate = count / (time.monotonic() - started)
    spent = 1000 * np.subtract(server.cpu_seconds(), before) / count
    return rate, spent.sum(), spent[0]


def main(
    seconds: float = 1, rounds: int = 21, callers: int = 64, baseline: Path | None = None
) -> None:
    """Each answer has three boxes. The rows take turns, and each figure is its rounds' median.

    BASELINE is an installed checkout of another version, to measure in the same run.
    """
    scene = Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB")
    with ExitStack() as stack:

        def start(*flags: str, **settings: Any) -> Server:
            return stack.enter_context(Server(*flags, module="benchmarks.front_end", **settings))

        # A server for each row, so that the rows have the same history.
        rows: dict[str, tuple[Server, _Load]]
        rows = {"gRPC": (start(), _grpc_calls), "HTTP": (start(http_port=0), _http_calls)}
        rows["gRPC, 2 front ends"] = (start("--front-ends=2"), _client_calls)
        if baseline:
            rows["gRPC, baseline"] = (start(checkout=baseline), _grpc_calls)
            rows["HTTP, baseline"] = (start(checkout=baseline, http_port=0), _http_calls)

        print("| JPEG | Protocol | Calls per second | CPU ms per call | The scheduler's |")
        for width, height in ((160, 120), (320, 240), (640, 480)):
            scene.resize((width, height)).save(file := io.BytesIO(), "JPEG")
            figures: dict[str, list[tuple[float, float, float]]] = {name: [] for name in rows}
            for name in list(rows) * rounds:
                measuring = _measure(*rows[name], file.getvalue(), callers, seconds)
                figures[name].append(asyncio.run(measuring))
            for name, measured in figures.items():
                rate, cpu_time, in_scheduler = np.median(measured, axis=0)
                row = f"{name} | {rate:.0f} | {cpu_time:.2f} | {in_scheduler:.3f}"
                print(f"| {width} by {height} | {row} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        with patch("roiserve.engines.factory.open_engine", _FreeEngine):
            command.main()
    typer.run(main)
