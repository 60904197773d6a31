"""make build/peers && python -m benchmarks.compare PHOTOS"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Annotated

import torch
import typer

import roiserve
from benchmarks.compare import peers
from benchmarks.compare.contenders import CONTENDERS, Detect, as_found, started
from benchmarks.timing import describe
from roiserve.models.export import export_folder
from roiserve.models.folder import open_folder
from roiserve.models.importers.checking import compare
from roiserve_client._cli.bench import arrivals
from roiserve_client._folders import find_photos
from tests.server.sources import torchvision_model

_CALLERS = 8


def _prepare(folder: Path, photo: bytes) -> None:
    """A real ResNet-50 under seeded heads that give many boxes, in each contender's form."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / peers.GRAPH).exists():
        model = torchvision_model("fasterrcnn_resnet50_fpn", classes=90)
        torch.save(model.state_dict(), folder / peers.WEIGHTS)
        if not (folder / "ours").exists():
            roiserve.import_torchvision(model, folder / "imported", list(map(str, range(1, 91))))
            export_folder(open_folder(str(folder / "imported")), folder / "ours")
        peers.export(folder, peers.decoded(photo))


def _latencies(detect: Detect, photos: list[bytes], rate: float, count: int) -> str:
    def timed(photo: bytes, due: float) -> float:
        detect(photo)
        return time.perf_counter() - due

    with ThreadPoolExecutor(count) as callers:
        seconds = sorted(callers.map(timed, cycle(photos), arrivals(rate, count)))
    return ", ".join(f"{seconds[math.ceil(share * count) - 1]:.1f}" for share in (0.5, 0.99))


def main(
    photos: Path,
    count: Annotated[int, typer.Option(help="Photos in each measurement.")] = 100,
    loads: Annotated[
        str, typer.Option(help="Arrival rates, over eager's throughput.")
    ] = "0.5,1,1.5",
    only: Annotated[str, typer.Option(help="Contenders.")] = ",".join(CONTENDERS),
    work: Path = Path("build/compare"),
) -> None:
    """Serves one Faster R-CNN R50-FPN in float32 on the CPU, through each contender in turn."""
    files = [photo.read_bytes() for photo in find_photos(photos)[:count]]
    _prepare(work, files[0])
    thresholds = open_folder(str(work / "ours")).spec.thresholds

    predict = peers.eager(work, tuned=False)
    predict([peers.decoded(files[0])])
    began = time.perf_counter()
    expected = [as_found(predict([peers.decoded(file)])[0]) for file in files]
    eager = len(files) / (time.perf_counter() - began)
    del predict

    rates = [float(load) * eager for load in loads.split(",") if load]
    print(f"{describe(torch.device('cpu'))}\ntorchvision eager: {eager:.3f} images a second\n")
    columns = [
        "Server",
        "Images a second",
        "Over eager",
        "First answer, s",
        "Peak MB",
        "Same boxes",
    ]
    print("|", " | ".join([*columns, *(f"p50, p99 at {rate:.2f}/s" for rate in rates)]), "|")
    for kind in only.split(","):
        with started(kind, work, files[0]) as server, ThreadPoolExecutor(_CALLERS) as callers:
            began = time.perf_counter()
            answers = list(callers.map(server.detect, files))
            rate = len(files) / (time.perf_counter() - began)
            latencies = [_latencies(server.detect, files, one, len(files)) for one in rates]
        pairs = zip(answers, expected, strict=True)
        matched, unmatched = map(
            sum, zip(*(compare(*pair, thresholds) for pair in pairs), strict=True)
        )
        print(
            f"| {CONTENDERS[kind]} | {rate:.3f} | {rate / eager:.2f} "
            f"| {server.first_answer_seconds:.0f} | {server.peak_megabytes:.0f} "
            f"| {matched / (matched + unmatched):.1%} |",
            *(f"{one} |" for one in latencies),
            flush=True,
        )


typer.run(main)
