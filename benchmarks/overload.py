"""The server under more than it can take: python -m benchmarks.overload --help"""

import asyncio
import io
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from random import Random

import typer
from PIL import Image

from benchmarks.server import Server
from roiserve_client import AsyncClient, Client, Error
from roiserve_common.image_files import find_images
from testing import http_client

app = typer.Typer(add_completion=False)


_is_http = itertools.cycle([False, True])


async def _status(
    server: Server, client: AsyncClient, image: bytes, timeout: float | None = None
) -> str:
    """How one call ends. Every second one goes over HTTP."""
    try:
        if next(_is_http):
            await http_client.detect(server.http_url, image, timeout=timeout)
        else:
            await client.detect(image, timeout=timeout)
    except Error as error:
        return error.code.name
    return "OK"


async def _peak(server: Server, images: Sequence[bytes], callers: int, seconds: float) -> float:
    """Images a second, with callers who each wait for their answer."""
    turns, started = itertools.cycle(images), time.monotonic()

    async def caller() -> int:
        count = 0
        while time.monotonic() < started + seconds:
            count += await _status(server, client, next(turns)) == "OK"
        return count

    async with AsyncClient(server.address) as client:
        answered = await asyncio.gather(*(caller() for _ in range(callers)))
    return sum(answered) / (time.monotonic() - started)


async def _flood(
    server: Server, images: Sequence[bytes], rate: float, seconds: float, deadline: float
) -> tuple[float, Counter[str], list[int]]:
    """Poisson arrivals that wait for nobody. Returns answers a second, statuses, and memory."""
    random, statuses, memory = Random(0), Counter[str](), list[int]()

    async def call(image: bytes) -> None:
        statuses[await _status(server, client, image, deadline)] += 1

    async with AsyncClient(server.address, retry_for=0) as client:
        due = started = time.monotonic()
        calls: set[asyncio.Task[None]] = set()
        for image in itertools.cycle(images):
            due += random.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
            if time.monotonic() - started >= seconds * (len(memory) + 1) / 4:
                memory.append(server.megabytes())
            if len(memory) == 4:
                break
            calls.add(task := asyncio.create_task(call(image)))
            task.add_done_callback(calls.discard)
        useful, finished = statuses["OK"] / (time.monotonic() - started), statuses.copy()
        for task in calls:
            task.cancel()
    return useful, finished, memory


@app.command()
def flood(images: Path, model: str = "rfcn-voc", seconds: float = 60, callers: int = 8) -> None:
    """Ten times the capacity. The peak is measured before and after each flood."""
    jpegs = [image.read_bytes() for image in find_images(images)[:100]]

    async def measure(server: Server) -> None:
        print("| Deadline | Peak | Sent | Answered in time | Share | Memory by quarter, MB | |")
        after = await _peak(server, jpegs, callers, seconds / 2)
        for deadline in (3, 10, 300):
            before = after
            useful, statuses, memory = await _flood(server, jpegs, 10 * before, seconds, deadline)
            after = await _peak(server, jpegs, callers, seconds / 2)
            peak = (before + after) / 2
            print(
                f"| {deadline} s | {peak:.2f} | {10 * before:.1f} | {useful:.2f} "
                f"| {useful / peak:.0%} | {', '.join(map(str, memory))} | {dict(statuses)} |",
                flush=True,
            )

    with Server(model, http_port=0) as server:
        asyncio.run(measure(server))


def _burst(model: str, image: bytes, count: int) -> None:
    async def send(server: Server) -> Counter[str]:
        async with AsyncClient(server.address, timeout=900) as client:
            return Counter(
                await asyncio.gather(*(_status(server, client, image) for _ in range(count)))
            )

    with Server(model, http_port=0) as server:
        server.forget_peak()
        before, statuses = server.megabytes(), asyncio.run(send(server))
        added = server.megabytes("VmHWM") - before
    print(f"{count} files of {len(image):,} bytes added {added} MB to {before}: {dict(statuses)}")


@app.command()
def pixels(model: str = "rfcn-voc", format: str = "PNG") -> None:
    """300 small files of 12 megapixels, at once. A PNG has to be decoded whole."""
    stripes = Image.linear_gradient("L").resize((4000, 3000)).convert("RGB")
    _burst(model, _encode(stripes, format), 300)


@app.command()
def sizes(model: str = "rfcn-voc", count: int = 1000) -> None:
    """Memory after each tenth of a run in which no two images have the same size."""
    random, scene = Random(0), Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50)
    sides = range(64, 2000, 3)
    drawn = random.sample(list(itertools.product(sides, sides)), count)
    with Server(model) as server, Client(server.address) as client:
        memory = [server.megabytes()]
        files = (_encode(scene.resize(size).convert("RGB"), "JPEG") for size in drawn)
        for number, outcome in enumerate(client.detect_stream(files), 1):
            if isinstance(outcome, Error):
                raise outcome
            if number % max(1, count // 10) == 0:
                memory.append(server.megabytes())
    print(f"MB, from the start: {', '.join(map(str, memory))}")


def _encode(image: Image.Image, format: str) -> bytes:
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


if __name__ == "__main__":
    app()
