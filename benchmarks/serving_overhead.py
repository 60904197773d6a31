"""What serving costs over the bare engine: python -m benchmarks.serving_overhead IMAGES"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
import typer

from benchmarks.server import Server
from benchmarks.timing import describe_machine
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode_file
from roiserve.system.allocator import keep_freed_memory
from roiserve_client import Client
from roiserve_common.image_files import find_images

_CALLERS = 8


def main(
    images: Path, model: str = "rfcn-voc", precision: str = "auto", count: int = 16, rounds: int = 7
) -> None:
    """The two take turns. The bare engine is handed decoded images, one at a time."""
    keep_freed_memory()
    paths, engine = (
        find_images(images)[:count],
        open_engine(model, "cpu", PlanOptions(precision=precision)),
    )
    decoded = [decode_file(path, engine.sizing) for path in paths]

    def rate(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return len(paths) / (time.perf_counter() - began)

    with (
        Server(model, "--device=cpu", f"--precision={precision}") as server,
        Client(server.address, timeout=600) as client,
        ThreadPoolExecutor(_CALLERS) as callers,
    ):
        turns = (
            lambda: [engine.run([image]) for image in decoded],
            lambda: list(callers.map(client.detect, paths)),
        )
        pairs = [list(map(rate, turns)) for _ in range(rounds + 1)][1:]
    bare, served = map(median, zip(*pairs, strict=True))
    print(describe_machine(torch.device("cpu")))
    print(f"{model} in {engine.plan.precision}, images a second:")
    print(f"bare {bare:.2f}, served {served:.2f}; the median ratio is", end=" ")
    print(f"{median(served / bare for bare, served in pairs):.1%}")


typer.run(main)
