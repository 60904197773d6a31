"""Measures tiling on mosaics of VOC images: python -m benchmarks.tiling --help

The rules for merging were chosen on mosaics of trainval images. Other rules gained little there at
a tile of 768: 0.3 mAP by averaging the matched boxes, 0.4 by a learnt score, and about 1 by
averaging over tiles that overlap by half, which doubles the passes.
"""

import io
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import numpy as np
import typer
from PIL import Image

from benchmarks.server import Server
from roiserve.core.images import Size
from roiserve.core.instances import Detection
from roiserve.training.datasets import LabelledImage, read_dataset
from roiserve.training.voc_eval import average_precisions
from roiserve_client import Client

_CELL, _MOSAIC = (500, 375), (4000, 3000)
_IMAGES_PER_MOSAIC = 64
_LOWEST_SCORE = 0.01
_MEGAPIXELS = (12, 25, 50, 100)


def _mosaic(images: list[LabelledImage], path: Path, size: tuple[int, int]) -> LabelledImage:
    """Writes images as one image of a width and a height. Each is shrunk to fit its cell."""
    columns = size[0] // _CELL[0]
    canvas, boxes = Image.new("RGB", size, "grey"), []
    for index, image in enumerate(images):
        corner = (index % columns * _CELL[0], index // columns * _CELL[1])
        with Image.open(image.path) as cell:
            cell.thumbnail(_CELL)
            canvas.paste(cell, corner)
            boxes.append(image.boxes * (cell.width / image.size.width) + corner * 2)
    canvas.save(path, quality=92)
    return LabelledImage(
        path,
        Size(canvas.height, canvas.width),
        np.concatenate(boxes, dtype=np.float32),
        tuple(label for image in images for label in image.labels),
        np.concatenate([image.difficult for image in images]),
        np.concatenate([image.crowd for image in images]),
    )


def _mean_ap(client: Client, images: Sequence[LabelledImage], tile: int) -> float:
    results = (client.detect(labelled.path, None, _LOWEST_SCORE, tile=tile) for labelled in images)
    answers = (
        [
            Detection(detection.label, detection.score, detection.box)
            for detection in result.detections
        ]
        for result in results
    )
    return mean(average_precisions(images, answers).values())


def _cost(server: Server, client: Client, mosaic: Path, tile: int) -> None:
    """Times ever larger images, made by repeating one mosaic."""
    pixels = np.asarray(Image.open(mosaic))
    server.forget_peak()
    before = server.megabytes()  # once, since the server keeps the memory that it frees
    print("| Megapixels | Seconds | Seconds per megapixel | Objects | Added memory, MB |")
    for megapixels in _MEGAPIXELS:
        height, width = (round(side * (megapixels * 1e6 / 12) ** 0.5) for side in (3, 4))
        repeated = np.tile(pixels, (3, 3, 1))[:height, :width]
        Image.fromarray(repeated).save(file := io.BytesIO(), "JPEG", quality=90)
        started = time.perf_counter()
        found = client.detect(file.getvalue(), tile=tile).detections
        seconds, added = time.perf_counter() - started, server.megabytes("VmHWM") - before
        figures = (f"{seconds:.1f}", f"{seconds / megapixels:.2f}", len(found), added)
        print("", megapixels, *figures, "", sep=" | ", flush=True)


def main(voc: Path, tile: int = 768, mosaics: int = 3, precision: str = "auto") -> None:
    """Scores rfcn-voc on the first test images in VOC, alone and as 4000 by 3000 mosaics."""
    images = read_dataset(voc).test[: mosaics * _IMAGES_PER_MOSAIC]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("rfcn-voc", f"--precision={precision}") as server,
        Client(server.address, timeout=3600) as client,
    ):
        large = [
            _mosaic(
                images[start : start + _IMAGES_PER_MOSAIC], Path(folder, f"{start}.jpg"), _MOSAIC
            )
            for start in range(0, len(images), _IMAGES_PER_MOSAIC)
        ]
        (model,) = client.list_models()
        one_tile = tile, round(tile * model.input_height / model.input_width)
        alone = [
            _mosaic([labelled], Path(folder, f"1-{labelled.path.name}"), one_tile)
            for labelled in images
        ]
        print(f"The images one by one: {_mean_ap(client, images, 0):.1f} mAP")
        print(f"Each alone in a tile of {tile}: {_mean_ap(client, alone, 0):.1f} mAP")
        print(f"The mosaics whole: {_mean_ap(client, large, 0):.1f} mAP")
        for side in (tile, model.input_width):
            score = _mean_ap(client, large, side)
            print(f"The mosaics with tile={side}: {score:.1f} mAP", flush=True)
        _cost(server, client, large[0].path, tile)


if __name__ == "__main__":
    typer.run(main)
