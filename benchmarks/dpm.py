"""DPM beside `cv::dpm`: make build/opencv_dpm && python -m benchmarks.dpm MODEL.xml IMAGE"""

import subprocess
import tempfile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer
from PIL import Image, ImageOps

from benchmarks.timing import describe_machine, median_milliseconds
from roiserve.convert.importers.dpm.importer import from_dpm
from roiserve.engines.engine import Engine
from roiserve.engines.factory import open_engine
from roiserve.images.decoder import decode_file
from roiserve.store.folder import save_model
from roiserve.system.allocator import keep_freed_memory

_OPENCV = Path(__file__).parents[1] / "build" / "opencv_dpm"


def _compare_speed(engine: Engine, model: Path, image: Path, rounds: int) -> None:
    """From decoded pixels to boxes."""
    decoded, threads = decode_file(image, engine.sizing), str(torch.get_num_threads())
    pipe = subprocess.PIPE
    with subprocess.Popen([_OPENCV, model, image, threads], stdin=pipe, stdout=pipe) as opencv:

        def theirs() -> int:
            assert opencv.stdin
            assert opencv.stdout
            opencv.stdin.write(b"\n")
            opencv.stdin.flush()
            return int(opencv.stdout.readline())

        def ours() -> int:
            return sum(detection.score > 0.5 for detection in engine.run([decoded]).instances[0])

        slow, fast = median_milliseconds([theirs, ours], engine.device, rounds)
        stages = engine.run([decoded]).stage_seconds.items()
        print(
            f"| {decoded.original.width} by {decoded.original.height} | {slow:.0f} | {fast:.1f} "
            f"| {slow / fast:.1f} | {theirs()}, {ours()} |",
            ", ".join(f"{name} {1000 * seconds:.1f}" for name, seconds in stages),
        )


def main(model: Path, image: Path, device: str = "cpu", rounds: int = 11) -> None:
    keep_freed_memory()
    with TemporaryDirectory() as folder:
        save_model(Path(folder), *from_dpm(model, None))
        engine = open_engine(folder, device)
    print(describe_machine(engine.device))
    print("| Size | cv::dpm, ms | Ours | Ratio | Detections of each |")
    with tempfile.TemporaryDirectory() as folder:
        for size in ((640, 480), (1920, 1080)):
            ImageOps.fit(Image.open(image).convert("RGB"), size).save(file := Path(folder, "a.png"))
            _compare_speed(engine, model, file, rounds)


typer.run(main)
