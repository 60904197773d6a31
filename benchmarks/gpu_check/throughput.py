"""Served throughput and latency by the number of front ends, beside torchvision's best.

The load comes from several processes, since one Python client would be the limit itself.
"""

import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain, cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.gpu_check.results import (
    DEVICE,
    IMAGES,
    IS_REHEARSAL,
    MODELS,
    WORK,
    read_tables,
    record,
)
from benchmarks.gpu_check.saturation import LoadMonitor, bottlenecks
from benchmarks.server import Server
from roiserve_client import Client

_PROCESSES, _CALLERS_EACH = (2, 2) if IS_REHEARSAL else (6, 24)
_FRONT_ENDS = (1, 2) if IS_REHEARSAL else (1, 4, 8)
_LONE_SECONDS, _LOADED_SECONDS = 2, 6
_START_SECONDS = 1.5  # for the client processes to import and connect


class Load(NamedTuple):
    latencies: list[float]
    batches: float
    cpu_seconds: float


def _call_until(address: str, callers: int, starts_at: float, seconds: float) -> Load:
    images = [path.read_bytes() for path in sorted(IMAGES.iterdir())]

    def call(first_image: int) -> list[tuple[float, int]]:
        calls: list[tuple[float, int]] = []
        turns = islice(cycle(images), first_image, None)
        while not calls or time.monotonic() < starts_at + seconds:
            sent = time.monotonic()
            batch_size = client.detect(next(turns)).batch_size
            calls.append((time.monotonic() - sent, batch_size))
        return calls

    with Client(address, timeout=120) as client, ThreadPoolExecutor(callers) as threads:
        client.list_models()
        time.sleep(max(0, starts_at - time.monotonic()))
        cpu_before = time.process_time()
        calls = list(chain.from_iterable(threads.map(call, range(callers))))
    batches = sum(1 / size for _, size in calls)
    return Load([latency for latency, _ in calls], batches, time.process_time() - cpu_before)


def _measure(name: str, front_ends: int, server: Server, clients: ProcessPoolExecutor) -> None:
    lone = _call_until(server.address, 1, time.monotonic(), _LONE_SECONDS)
    lone_ms = 1000 * median(lone.latencies)

    starts_at = time.monotonic() + _START_SECONDS
    arguments = (server.address, _CALLERS_EACH, starts_at, _LOADED_SECONDS)
    futures = [clients.submit(_call_until, *arguments) for _ in range(_PROCESSES)]
    time.sleep(max(0, starts_at - time.monotonic()))
    monitor, cpu_before = LoadMonitor(server.process.pid), server.cpu_seconds()
    loads = [future.result() for future in futures]
    elapsed, shares = time.monotonic() - starts_at, monitor.stop()
    spent = (now - before for now, before in zip(server.cpu_seconds(), cpu_before, strict=True))
    shares["scheduler_process"], *of_front_ends = (seconds / elapsed for seconds in spent)
    shares["busiest_front_end"] = max(of_front_ends)
    shares["busiest_client"] = max(load.cpu_seconds for load in loads) / elapsed

    latencies = sorted(chain.from_iterable(load.latencies for load in loads))
    throughput = len(latencies) / elapsed
    record(
        "Serving",
        model=name,
        front_ends=front_ends,
        images_per_second=throughput,
        lone_ms=lone_ms,
        **_beside_torchvision(name, throughput, lone_ms),
        callers=_PROCESSES * _CALLERS_EACH,
        p50_ms=1000 * median(latencies),
        p99_ms=1000 * latencies[int(0.99 * len(latencies))],
        mean_batch=len(latencies) / sum(load.batches for load in loads),
    )
    record(
        "Busy shares under load",
        model=name,
        front_ends=front_ends,
        saturated=bottlenecks(shares),
        **shares,
    )


def _beside_torchvision(name: str, throughput: float, lone_ms: float) -> dict[str, float]:
    rows = [row for row in read_tables().get("torchvision", []) if row["model"] == name]
    if not rows:
        return {}
    return {
        "throughput_over_theirs": throughput / max(row["images_per_second"] for row in rows),
        "lone_ms_over_theirs": lone_ms / min(row["ms"] for row in rows if row["batch"] == 1),
    }


def _start(name: str, front_ends: int) -> Server:
    started = time.monotonic()
    with (WORK / f"{name}-{front_ends}.log").open("w+") as log:
        try:
            server = Server(
                MODELS / name, f"--device={DEVICE}", f"--front-ends={front_ends}", log=log
            )
        finally:
            print(text := Path(log.name).read_text())
    plan = text.partition(f"{name} runs on ")[2].splitlines()[0]
    record("Starts", model=name, seconds=time.monotonic() - started, plan=plan)
    return server


def main() -> None:
    first, *others = _FRONT_ENDS
    runs = [("fpn", _FRONT_ENDS[-1]), ("rfcn", first), *(("rfcn", count) for count in others)]
    # A start is mostly the host's work, and takes long. The later ones reuse the first's trial.
    with ThreadPoolExecutor() as starters:
        servers = [
            server
            for some in (runs[:2], runs[2:])
            for server in starters.map(lambda run: _start(*run), some)
        ]
    with ProcessPoolExecutor(_PROCESSES, get_context("spawn")) as clients:
        for run, server in zip(runs, servers, strict=True):
            with server:
                _measure(*run, server, clients)


if __name__ == "__main__":
    main()
