"""`roiserve bench`"""

from __future__ import annotations

import json
import math
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, repeat
from pathlib import Path
from random import Random
from typing import NamedTuple

from roiserve_client import Error
from roiserve_client.cli.options import connect_from_args, number_between
from roiserve_common.image_files import find_images
from roiserve_common.progress import track_progress

EXAMPLES = ("bench photos/ --concurrency 16", "bench photos/ --rate 50 --requests 1000")
_MAX_CALLERS = 1024


class _Timing(NamedTuple):
    seconds: float
    batch_size: int


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="Images to send, in turn.")
    add = parser.add_argument_group("The load").add_argument
    add(
        "--requests",
        metavar="N",
        type=number_between(int, 1, 1e9),
        default=200,
        help="How many to send. By default 200.",
    )
    add(
        "--concurrency",
        metavar="N",
        type=number_between(int, 1, _MAX_CALLERS),
        default=8,
        help="Callers, each of which sends again when it is answered. By default 8.",
    )
    add(
        "--rate",
        metavar="N",
        type=number_between(float, 0.001, 1e6),
        help="Instead, send this many per second, at random and waiting for no answer.",
    )
    add = parser.add_argument_group("Output").add_argument
    add("--json", action="store_true", help="Print JSON instead of a table.")


def run(args: Namespace) -> int:
    """Measure a running server's throughput, latency and batching."""
    requests, concurrency, rate = args.requests, args.concurrency, args.rate
    images = [image.read_bytes() for image in find_images(args.folder)[:requests]]

    def time_one(index: int, due: float | None) -> _Timing | Error:
        sent = due or time.perf_counter()  # a send that is late counts against the latency
        try:
            result = client.detect(images[index % len(images)], args.model)
        except Error as error:
            return error
        return _Timing(time.perf_counter() - sent, result.batch_size)

    threads = _MAX_CALLERS if rate else concurrency
    with connect_from_args(args) as client, ThreadPoolExecutor(threads) as callers:
        client.list_models()  # connects before the clock starts
        started = time.perf_counter()
        if rate:
            moments = track_progress(arrivals(rate, requests), requests, "Sending")
            outcomes = list(callers.map(time_one, count(), moments))
        else:
            answers = callers.map(time_one, range(requests), repeat(None))
            outcomes = list(track_progress(answers, requests, "Sending"))
        elapsed = time.perf_counter() - started

    timings = [outcome for outcome in outcomes if isinstance(outcome, _Timing)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, Error)]
    if not timings:
        raise errors[0]
    latencies = sorted(1000 * timing.seconds for timing in timings)
    p50, p99 = (latencies[math.ceil(share * len(latencies)) - 1] for share in (0.5, 0.99))
    # Each request is that share of a batch.
    mean_batch_size = len(timings) / sum(1 / timing.batch_size for timing in timings)
    failed = Counter(error.code.name for error in errors)
    if args.json:
        report = {
            "answered": len(timings),
            "failed": failed,
            "images_per_second": len(timings) / elapsed,
            "p50_ms": p50,
            "p99_ms": p99,
            "mean_batch_size": mean_batch_size,
        }
        print(json.dumps(report, indent=2))
    else:
        load = f"sent at {rate:g} a second" if rate else f"{concurrency} at a time"
        print(f"answered         {len(timings)} of {requests}, {load}")
        print(f"throughput       {len(timings) / elapsed:.2f} images/s")
        print(f"latency          p50 {p50:.1f} ms, p99 {p99:.1f} ms")
        print(f"mean batch size  {mean_batch_size:.2f}")
        for code, number in failed.items():
            print(f"failed           {number} with {code}")
    return int(bool(errors))


def arrivals(rate: float, requests: int) -> Iterator[float]:
    """Yields each moment of a Poisson process, when it comes."""
    random, due = Random(0), time.perf_counter()
    for _ in range(requests):
        time.sleep(max(0, due - time.perf_counter()))
        yield due
        due += random.expovariate(rate)
