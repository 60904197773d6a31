"""A served Mask R-CNN R50-FPN beside torchvision's: python -m benchmarks.masks IMAGES

Its heads are seeded, so every image has 100 masks, which is the most work that it can give.

torchvision has channels-last weights and our allocator settings. It stops at masks of bools, while
ours are also encoded and sent.
"""

import io
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import typer
from PIL import Image
from torchvision.transforms.functional import to_tensor

import roiserve
from benchmarks.server import Server
from roiserve.system.allocator import keep_freed_memory
from roiserve_client import Client
from roiserve_common.image_files import find_images
from testing.source_models import torchvision_model

_LOWEST_SCORE, _CALLERS = 0.05, 4


@torch.inference_mode()
def _run_torchvision(model: Any, images: Sequence[bytes]) -> int:
    """It stops at masks of bools, and so is spared their encoding."""
    count = 0
    for image in images:
        (result,) = model([to_tensor(Image.open(io.BytesIO(image)).convert("RGB"))])
        count += len(result["masks"] >= 0.5)
    return count


def _run_ours(client: Client, images: Sequence[bytes], **options: Any) -> int:
    with ThreadPoolExecutor(_CALLERS) as callers:
        results = callers.map(partial(client.detect, min_score=_LOWEST_SCORE, **options), images)
        return sum(
            detection.mask is not None for result in results for detection in result.detections
        )


def _compare(
    rows: dict[str, Callable[[Sequence[bytes]], int]], images: list[bytes], rounds: int
) -> None:
    masks = {name: run(images) / len(images) for name, run in rows.items()}  # this warms them up
    seconds: dict[str, list[float]] = {name: [] for name in rows}
    for name in list(rows) * rounds:
        started = time.perf_counter()
        rows[name](images)
        seconds[name].append(time.perf_counter() - started)
    print("| | Masks per image | Images per second | Over torchvision |")
    for name, times in seconds.items():
        ratio = median(a / b for a, b in zip(seconds["torchvision"], times, strict=True))
        print(f"| {name} | {masks[name]:.0f} | {len(images) / median(times):.3f} | {ratio:.2f} |")


def _memory(server: Server, client: Client, image: Path) -> None:
    Image.open(image).resize((4000, 3000)).save(file := io.BytesIO(), "JPEG")
    peaks = []
    for boxes_only in (True, True, False):
        server.forget_peak()
        result = client.detect(file.getvalue(), min_score=_LOWEST_SCORE, boxes_only=boxes_only)
        peaks.append(server.megabytes("VmHWM"))
    lengths = [len(detection.mask.counts) for detection in result.detections if detection.mask]
    print(
        f"{len(lengths)} masks on 12 megapixels, of {sum(lengths) / 1e6:.1f} MB in all, add "
        f"{peaks[2] - peaks[1]} MB to the peak of the same call with boxes_only."
    )


def main(images: Path, count: int = 4, rounds: int = 3) -> None:
    keep_freed_memory()
    paths = find_images(images)[:count]
    model = torchvision_model("maskrcnn_resnet50_fpn", 90)
    with tempfile.TemporaryDirectory() as folder:
        roiserve.import_torchvision(model, folder, [str(number) for number in range(90)])
        model.to(memory_format=torch.channels_last)
        with Server(folder, "--precision=fp32") as server, Client(server.address) as client:
            _memory(server, client, paths[0])
            rows: dict[str, Callable[[Sequence[bytes]], int]] = {
                "torchvision": partial(_run_torchvision, model),
                "roiserve": partial(_run_ours, client),
                "roiserve, `max_boxes=10`": partial(_run_ours, client, max_boxes=10),
                "roiserve, `boxes_only`": partial(_run_ours, client, boxes_only=True),
            }
            _compare(rows, [path.read_bytes() for path in paths], rounds)


if __name__ == "__main__":
    typer.run(main)
