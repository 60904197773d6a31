"""Measures tiling on mosaics of VOC photos: python -m benchmarks.tiles --help"""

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
from roiserve.training.datasets import LabelledPhoto, read_dataset
from roiserve.training.voc_rule import average_precisions
from roiserve_client import Client

_CELL = (500, 375)
_PHOTOS_PER_MOSAIC = 64
_LOWEST_SCORE = 0.01
_MEGAPIXELS = (12, 25, 50, 100)


def _mosaic(photos: list[LabelledPhoto], path: Path) -> LabelledPhoto:
    """Writes a square number of photos as one picture. Each is shrunk to fit its cell."""
    columns = round(len(photos) ** 0.5)
    picture, boxes = Image.new("RGB", (columns * _CELL[0], columns * _CELL[1]), "grey"), []
    for index, photo in enumerate(photos):
        corner = (index % columns * _CELL[0], index // columns * _CELL[1])
        with Image.open(photo.path) as cell:
            cell.thumbnail(_CELL)
            picture.paste(cell, corner)
            boxes.append(photo.boxes * (cell.width / photo.size.width) + corner * 2)
    picture.save(path, quality=92)
    return LabelledPhoto(
        path,
        Size(picture.height, picture.width),
        np.concatenate(boxes, dtype=np.float32),
        tuple(label for photo in photos for label in photo.labels),
        np.concatenate([photo.difficult for photo in photos]),
        np.concatenate([photo.crowd for photo in photos]),
    )


def _mean_ap(client: Client, photos: Sequence[LabelledPhoto], tile: int) -> float:
    results = (client.detect(one.path, None, _LOWEST_SCORE, tile=tile) for one in photos)
    answers = (
        [Detection(one.label, one.score, one.box) for one in result.detections]
        for result in results
    )
    return mean(average_precisions(photos, answers).values())


def _cost(server: Server, client: Client, mosaic: Path, tile: int) -> None:
    """Times ever larger pictures, made by repeating one mosaic."""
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
    """Scores rfcn-voc on the first test photos in VOC, alone and as 4000 by 3000 mosaics."""
    photos = read_dataset(voc).test[: mosaics * _PHOTOS_PER_MOSAIC]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("rfcn-voc", f"--precision={precision}") as server,
        Client(server.address, timeout=3600) as client,
    ):
        large = [
            _mosaic(photos[start : start + _PHOTOS_PER_MOSAIC], Path(folder, f"{start}.jpg"))
            for start in range(0, len(photos), _PHOTOS_PER_MOSAIC)
        ]
        print(f"The photos one by one: {_mean_ap(client, photos, 0):.1f} mAP")
        print(f"The mosaics whole: {_mean_ap(client, large, 0):.1f} mAP")
        print(f"The mosaics with tile={tile}: {_mean_ap(client, large, tile):.1f} mAP", flush=True)
        _cost(server, client, large[0].path, tile)


if __name__ == "__main__":
    typer.run(main)
