"""DPM beside `cv::dpm`: make build/opencv_dpm && python -m benchmarks.dpm MODEL.xml PHOTO"""

import subprocess
import tempfile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer
from PIL import Image, ImageOps

from benchmarks.timing import describe, median_milliseconds
from roiserve.convert.importers.dpm.importer import from_dpm
from roiserve.engines.engine import Engine
from roiserve.engines.factory import open_engine
from roiserve.images.decoder import decode_file
from roiserve.store.folder import save_model
from roiserve.system.allocator import keep_freed_memory

_OPENCV = Path(__file__).parents[1] / "build" / "opencv_dpm"


def _race(engine: Engine, model: Path, photo: Path, rounds: int) -> None:
    """From decoded pixels to boxes."""
    image, threads = decode_file(photo, engine.sizing), str(torch.get_num_threads())
    pipe = subprocess.PIPE
    with subprocess.Popen([_OPENCV, model, photo, threads], stdin=pipe, stdout=pipe) as opencv:

        def theirs() -> int:
            assert opencv.stdin
            assert opencv.stdout
            opencv.stdin.write(b"\n")
            opencv.stdin.flush()
            return int(opencv.stdout.readline())

        def ours() -> int:
            return sum(one.score > 0.5 for one in engine.run([image]).instances[0])

        slow, fast = median_milliseconds([theirs, ours], engine.device, rounds)
        stages = engine.run([image]).stage_seconds.items()
        print(
            f"| {image.original.width} by {image.original.height} | {slow:.0f} | {fast:.1f} "
            f"| {slow / fast:.1f} | {theirs()}, {ours()} |",
            ", ".join(f"{name} {1000 * seconds:.1f}" for name, seconds in stages),
        )


def main(model: Path, photo: Path, device: str = "cpu", rounds: int = 11) -> None:
    keep_freed_memory()
    with TemporaryDirectory() as folder:
        save_model(Path(folder), *from_dpm(model, None))
        engine = open_engine(folder, device)
    print(f"{describe(engine.device)}\n| Size | cv::dpm, ms | Ours | Ratio | Detections of each |")
    with tempfile.TemporaryDirectory() as folder:
        for size in ((640, 480), (1920, 1080)):
            ImageOps.fit(Image.open(photo).convert("RGB"), size).save(file := Path(folder, "a.png"))
            _race(engine, model, file, rounds)


typer.run(main)
