"""What one caller's load does to another's small calls: python -m benchmarks.fair_queuing --help"""

import asyncio
import io
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import pillow_heif
import typer
from PIL import Image

from benchmarks.server import Server
from roiserve_client import AsyncClient, Error, Result
from roiserve_common.proto import messages
from testing.relay import Link, relay

_Load = Callable[[AsyncClient], Awaitable[int]]
"""Sends some images, and returns how many were answered."""
_ROUND_TRIP_SECONDS = 0.05


def _encode(image: Image.Image, format: str, **settings: object) -> bytes:
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def _loads(jpeg: bytes) -> dict[str, _Load]:
    def batch_of(images: list[bytes]) -> _Load:
        async def load(client: AsyncClient) -> int:
            # In one call, which `detect_batch` would split.
            requests = [{"image": image} for image in images]
            reply = await client._pool.first.batch_detect(
                messages.BatchDetectRequest(requests=requests)
            )
            return sum(result.HasField("response") for result in reply.results)

        return load

    async def nothing(_: AsyncClient) -> int:
        await asyncio.sleep(2)
        return 0

    async def stream(client: AsyncClient) -> int:
        return sum(
            [isinstance(answer, Result) async for answer in client.detect_stream([jpeg] * 200)]
        )

    pillow_heif.register_heif_opener()
    large = Image.open(io.BytesIO(jpeg)).resize((4032, 3024))
    heic = _encode(large, "HEIF", enc_params={"preset": "ultrafast"})
    huge = _encode(Image.linear_gradient("L").resize((12_000, 10_000)).convert("RGB"), "PNG")
    return {
        "Nothing": nothing,
        "A stream": stream,
        "Two PNGs of 120 megapixels": batch_of([huge] * 2),
        "A batch of 16 HEICs": batch_of([heic] * 16),
        "A batch of 256 images": batch_of([jpeg] * 256),
    }


async def _beside(server: Server, load: _Load, image: bytes) -> str:
    """The small calls' times while the load lasts. They share its connection."""
    seconds, refused = [], 0
    async with AsyncClient(server.address) as client:
        loading = asyncio.ensure_future(load(client))
        while not (await asyncio.wait([loading], timeout=0.2))[0]:
            started = time.monotonic()
            try:
                await client.detect(image)
                seconds.append(time.monotonic() - started)
            except Error:
                refused += 1
    return f"{median(seconds):.2f} | {max(seconds):.2f} | {refused}"


async def _throughput(server: Server, load: _Load, link: Link | None = None) -> float:
    async def measure(address: str) -> float:
        async with AsyncClient(address) as client:
            await client.list_models()
            started = time.monotonic()
            return await load(client) / (time.monotonic() - started)

    if link is None:
        return await measure(server.address)
    async with relay(server.address, link) as address:
        return await measure(address)


def _callers(count: int, calls_each: int, image: bytes) -> _Load:
    async def load(client: AsyncClient) -> int:
        async def caller() -> None:
            for _ in range(calls_each):
                await client.detect(image)

        await asyncio.gather(*(caller() for _ in range(count)))
        return count * calls_each

    return load


def main(model: Path, image: Path, baseline: Path | None = None, rounds: int = 5) -> None:
    """MODEL should be fast. BASELINE is an installed checkout of another version, to compare."""
    jpeg = image.read_bytes()
    loads = _loads(jpeg)
    with ExitStack() as stack:
        servers = {"this": stack.enter_context(Server(model.absolute()))}
        if baseline:
            servers["baseline"] = stack.enter_context(Server(model.absolute(), checkout=baseline))

        print("| Beside | Version | Median s | Longest s | Refused |")
        for (name, load), (version, server) in itertools.product(loads.items(), servers.items()):
            print(f"| {name} | {version} | {asyncio.run(_beside(server, load, jpeg))} |")

        distant = Link(delay_seconds=_ROUND_TRIP_SECONDS / 2)
        megabyte, large = (_encode(Image.new("RGB", (n, n)), "BMP") for n in (577, 1826))
        print("\n| Load | Images per second, for each version | Over the last version's |")
        for name, load, link in (
            ("A stream", loads["A stream"], None),
            ("A batch of 256 images", loads["A batch of 256 images"], None),
            ("8 callers", _callers(8, 25, jpeg), None),
            ("8 callers of 1 MB, 50 ms away", _callers(8, 12, megabyte), distant),
            ("1 caller of 10 MB, 50 ms away", _callers(1, 5, large), distant),
        ):
            rates = [
                [asyncio.run(_throughput(server, load, link)) for server in servers.values()]
                for _ in range(rounds)
            ]
            medians = ", ".join(f"{median(column):.1f}" for column in zip(*rates, strict=True))
            print(f"| {name} | {medians} | {median(row[0] / row[-1] for row in rates):.2f} |")


if __name__ == "__main__":
    typer.run(main)
