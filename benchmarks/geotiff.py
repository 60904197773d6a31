"""Measures `detect --geojson` on ever larger GeoTIFFs: python -m benchmarks.geotiff --help"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
import typer
from rasterio.transform import from_origin

from benchmarks.server import Server

_SPACING, _OBJECT_SIDE = 500, 40
_PROGRAM = "from roiserve_client.cli import main; main()"


def _write_scene(path: Path, side: int, is_tiled: bool) -> None:
    """Dark noise in three bands, with a grid of bright squares. No window of it is empty."""
    cell = np.random.default_rng(0).integers(8, 12, (3, _SPACING, _SPACING), np.uint8)
    cell[:, 200 : 200 + _OBJECT_SIDE, 200 : 200 + _OBJECT_SIDE] = 255
    band = np.tile(cell, side // _SPACING)
    georeference = {"crs": "EPSG:32633", "transform": from_origin(500_000, 5_800_000, 0.3, 0.3)}
    layout = {"tiled": is_tiled, "compress": "zstd", "zstd_level": 1}
    with (
        rasterio.Env(GDAL_CACHEMAX=128 << 20),
        rasterio.open(
            path, "w", "GTiff", side, side, 3, dtype="uint8", **georeference, **layout
        ) as file,
    ):
        for top in range(0, side, _SPACING):
            file.write(band, window=((top, top + _SPACING), (0, side)))


def _run(*arguments: object) -> tuple[float, float, float]:
    """The client's seconds by the clock, its seconds of CPU, and its peak memory in MB."""
    command, started = [sys.executable, "-c", _PROGRAM, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        status_file, kilobytes = Path(f"/proc/{process.pid}/status"), 0
        # The peak in `wait4`'s answer would count this process, which the child was forked from.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if peak := status_file.read_text().partition("VmHWM:")[2]:
                kilobytes = int(peak.split()[0])
            time.sleep(0.05)
    _, status, usage = ended
    if status:
        raise SystemExit("the command failed")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, kilobytes * 1024 / 1e6


def main(model: str, sides: str = "5000,10000,20000", tile: int = 512) -> None:
    """Runs the client alone against a server of the model. A tiny one shows the client's cost."""
    print("| Layout | Side | Objects | Seconds | Client's CPU seconds | Per 100 megapixels | MB |")
    with tempfile.TemporaryDirectory() as folder, Server(model) as server:
        scene, out = Path(folder, "scene.tif"), Path(folder, "objects.geojson")
        flags = f"--server={server.address}", f"--tile={tile}", f"--geojson={out}"
        for layout in ("tiles", "strips"):
            for side in map(int, sides.split(",")):
                _write_scene(scene, side, is_tiled=layout == "tiles")
                seconds, cpu_seconds, megabytes = _run("detect", scene, *flags)
                objects = len(json.loads(out.read_text())["features"])
                times = (
                    f"{figure:.1f}"
                    for figure in (seconds, cpu_seconds, cpu_seconds * 1e8 / side**2)
                )
                print(
                    "", layout, side, objects, *times, round(megabytes), "", sep=" | ", flush=True
                )


if __name__ == "__main__":
    typer.run(main)
