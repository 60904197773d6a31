"""`roiserve bench`"""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, repeat
from pathlib import Path
from random import Random
from typing import Annotated, NamedTuple

from typer import Argument, Exit, Option

from roiserve_client import Error
from roiserve_client._cli.options import (
    DEFAULT_SERVER,
    CaOption,
    CertOption,
    JsonOption,
    KeyOption,
    ModelOption,
    ServerOption,
    TokenOption,
    connect,
)
from roiserve_client._folders import find_photos
from roiserve_client._progress import with_progress

_MOST_CALLERS = 1024


class _Timing(NamedTuple):
    seconds: float
    batch_size: int


def bench(
    folder: Annotated[Path, Argument(help="Images to send, in turn.")],
    server: ServerOption = DEFAULT_SERVER,
    model: ModelOption = None,
    requests: Annotated[int, Option(min=1, help="How many to send.")] = 200,
    concurrency: Annotated[
        int,
        Option(
            min=1, max=_MOST_CALLERS, help="Callers. Each sends again as soon as it is answered."
        ),
    ] = 8,
    rate: Annotated[
        float | None,
        Option(min=0.001, help="Send this many a second, at random and waiting for no answer."),
    ] = None,
    as_json: JsonOption = False,
    token_file: TokenOption = None,
    ca_file: CaOption = None,
    cert_file: CertOption = None,
    key_file: KeyOption = None,
) -> None:
    """Measure a running server's throughput, latency and batching."""
    images = [photo.read_bytes() for photo in find_photos([folder])[:requests]]

    def time_one(index: int, due: float | None) -> _Timing | Error:
        sent = due or time.perf_counter()  # a send that is late counts against the latency
        try:
            result = client.detect(images[index % len(images)], model)
        except Error as error:
            return error
        return _Timing(time.perf_counter() - sent, result.batch_size)

    with (
        connect(server, token_file, ca_file, cert_file, key_file) as client,
        ThreadPoolExecutor(_MOST_CALLERS if rate else concurrency) as callers,
    ):
        client.list_models()  # connects before the clock starts
        started = time.perf_counter()
        if rate:
            moments = with_progress(arrivals(rate, requests), requests, "Sending")
            outcomes = list(callers.map(time_one, count(), moments))
        else:
            answers = callers.map(time_one, range(requests), repeat(None))
            outcomes = list(with_progress(answers, requests, "Sending"))
        elapsed = time.perf_counter() - started

    timings = [one for one in outcomes if isinstance(one, _Timing)]
    errors = [one for one in outcomes if isinstance(one, Error)]
    if not timings:
        raise errors[0]
    latencies = sorted(1000 * timing.seconds for timing in timings)
    p50, p99 = (latencies[math.ceil(share * len(latencies)) - 1] for share in (0.5, 0.99))
    # Each request is that share of a batch.
    mean_batch_size = len(timings) / sum(1 / timing.batch_size for timing in timings)
    failed = Counter(error.code.name for error in errors)
    if as_json:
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
    if errors:
        raise Exit(1)


def arrivals(rate: float, requests: int) -> Iterator[float]:
    """Yields each moment of a Poisson process, when it comes."""
    random, due = Random(0), time.perf_counter()
    for _ in range(requests):
        time.sleep(max(0, due - time.perf_counter()))
        yield due
        due += random.expovariate(rate)
