"""YOLO beside OpenCV's dnn: python -m benchmarks.yolo IMAGES CFG..."""

import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
import typer

from benchmarks.timing import describe_machine, median_milliseconds
from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.engines.engine import Engine
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode
from roiserve.store.folder import save_model
from roiserve.system.allocator import keep_freed_memory
from testing.darknet import write_weights

_MIN_SCORE, _IOU, _CONSIDERED, _KEPT = 0.25, 0.45, 4096, 100


def _by_opencv(net: cv2.dnn.Net, size: tuple[int, int], image: bytes) -> object:
    pixels = cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR)
    assert pixels is not None
    net.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255, size, swapRB=True))
    rows = np.concatenate(net.forward(net.getUnconnectedOutLayersNames()))
    rows = rows[rows[:, 4] > _MIN_SCORE]
    priors, labels = np.nonzero(rows[:, 5:] > _MIN_SCORE)
    best = np.argsort(-rows[priors, 5 + labels])[:_CONSIDERED]
    priors, labels = priors[best], labels[best]
    boxes = np.hstack([rows[priors, :2] - rows[priors, 2:4] / 2, rows[priors, 2:4]]).tolist()
    scores = rows[priors, 5 + labels].tolist()
    return cv2.dnn.NMSBoxesBatched(boxes, scores, labels.tolist(), _MIN_SCORE, _IOU, top_k=_KEPT)


def _by_us(engine: Engine, image: bytes) -> object:
    return engine.run([decode(image, engine.sizing)])


def _compare_speed(cfg: Path, images: list[bytes], folder: Path, rounds: int) -> None:
    """From a JPEG's bytes to boxes. A `.cfg` with no `.weights` beside it gets seeded ones."""
    weights = cfg.with_suffix(".weights")
    weights = weights if weights.exists() else write_weights(cfg, folder / "seeded.weights")
    spec, detector = from_darknet(cfg, weights, None, None)
    floor = spec.thresholds.model_copy(update={"min_score": _MIN_SCORE})
    save_model(folder, spec.model_copy(update={"thresholds": floor}), detector)
    canvas, net = spec.preprocessing, cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    engines = [
        open_engine(str(folder), "cpu", PlanOptions(kind, "fp32"))
        for kind in ("torch", "onnxruntime")
    ]
    rivals = [
        partial(_by_opencv, net, (canvas.width, canvas.height)),
        *(partial(_by_us, engine) for engine in engines),
    ]
    turns = [lambda rival=rival: list(map(rival, images)) for rival in rivals]
    times = median_milliseconds(turns, torch.device("cpu"), rounds)
    slow, *ours = (time / len(images) for time in times)
    print(
        f"| {cfg.stem} at {canvas.width} | {slow:.1f} |",
        *(f"{t:.1f} | {slow / t:.2f} |" for t in ours),
    )


def main(images: Path, cfgs: list[Path], rounds: int = 11) -> None:
    jpegs = [file.read_bytes() for file in sorted(images.glob("*.jpg"))]
    keep_freed_memory()
    cv2.setNumThreads(torch.get_num_threads())
    print(f"{describe_machine(torch.device('cpu'))}, OpenCV {cv2.__version__}")
    print("| | OpenCV, ms | PyTorch engine | Ratio | ONNX Runtime engine | Ratio |")
    for cfg in cfgs:
        with tempfile.TemporaryDirectory() as folder:
            _compare_speed(cfg, jpegs, Path(folder), rounds)


typer.run(main)
