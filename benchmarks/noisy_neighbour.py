"""How long a small call takes beside each costly load, and how far the server's memory rises.

python -m benchmarks.noisy_neighbour
"""

import asyncio
import resource
import tempfile
import time
from collections.abc import Awaitable, Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import typer

from benchmarks.costly_loads import (
    LOADS_FOR_ANY_MODEL,
    blocky_jpeg,
    build_large_inputs,
    long_tiled_calls,
    wide_masks,
)
from benchmarks.server import Server
from benchmarks.soak import copy_at_smaller_size
from benchmarks.timing import describe_machine
from roiserve_client import Client
from testing import seeded

_MAX_SECONDS, _MAX_MEGABYTES = 1.0, 500
_USUAL_FILE_LIMIT = 1024


def _small_calls(address: str, parent: Connection) -> None:
    """Makes a plain and a tiled call in turn, and reports each one's longest time when asked."""
    image, longest = blocky_jpeg(320, 240), [0.0, 0.0]
    with Client(address) as client:
        while True:
            for kind, tile in enumerate((0, 200)):
                started = time.perf_counter()
                client.detect(image, "masks", 0.05, max_boxes=3, tile=tile)
                longest[kind] = max(longest[kind], time.perf_counter() - started)
            if parent.poll(0.05):
                parent.recv()
                parent.send(longest)
                longest = [0.0, 0.0]


async def no_load(_: Server) -> str:
    await asyncio.sleep(3)
    return ""


def main() -> None:
    print(describe_machine(torch.device("cpu")), end="\n\n")
    build_large_inputs()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_USUAL_FILE_LIMIT, most_files))
    with tempfile.TemporaryDirectory() as name:
        busy = copy_at_smaller_size("rfcn-voc", Path(name, "busy"), short_side=192)
        masks = seeded.write_small(Path(name, "masks"), "whole", None)
        with Server(busy, masks, http_port=0) as server:
            loads = [no_load, *LOADS_FOR_ANY_MODEL, wide_masks]
            raise typer.Exit(not _holds_beside(loads, server))


def _holds_beside(loads: list[Callable[[Server], Awaitable[str]]], server: Server) -> bool:
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    caller = context.Process(target=_small_calls, args=(server.address, theirs), daemon=True)
    caller.start()
    theirs.close()

    def longest_since_last_asked() -> list[float]:
        ours.send(None)
        return list(ours.recv())

    async def measure(load: Callable[[Server], Awaitable[str]]) -> bool:
        longest_since_last_asked()
        server.forget_peak()
        before = server.megabytes()
        outcome = await load(server)
        plain, tiled = longest_since_last_asked()
        rise = server.megabytes("VmHWM") - before
        title = load.__name__.replace("_", " ").capitalize()
        print(f"| {title} | {outcome} | {plain:.2f} | {tiled:.2f} | {rise} |", flush=True)
        bounded = max(plain, tiled) if load is long_tiled_calls else plain
        return bounded <= _MAX_SECONDS and rise < _MAX_MEGABYTES

    async def measure_all() -> list[bool]:
        return [await measure(load) for load in loads]

    print("| Load | Its outcome | Longest small call, s | Tiled, s | Rise in memory, MB |")
    print("| --- | --- | ---: | ---: | ---: |")
    return all(asyncio.run(measure_all()))


if __name__ == "__main__":
    typer.run(main)
