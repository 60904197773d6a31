"""YOLO beside PyTorch's steps and OpenCV's dnn: python -m benchmarks.yolo PHOTO [CFG...]"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import torch
import typer
from torch import Tensor
from torchvision.ops import batched_nms

import roiserve_ops
from benchmarks.timing import describe, median_milliseconds
from roiserve.allocator import keep_freed_memory
from roiserve.engines.choice import open_engine
from roiserve.engines.engine import Engine
from roiserve.images.decoding import decode
from roiserve.models.folder import save_model
from roiserve.models.importers.darknet import from_darknet
from tests.server.darknet import write_weights

_MIN_SCORE, _IOU, _CONSIDERED, _KEPT, _CLASSES = 0.25, 0.45, 4096, 100, 80


def _in_pytorch(grids: Sequence[Tensor], anchors: Tensor, side: int) -> Tensor:
    """It, too, reads the classes only of those priors whose objectness passes."""
    boxes, scores = [], []
    for grid, sizes in zip(grids, anchors.split(3), strict=True):
        logits, cells = grid[0].unflatten(0, (3, -1)).permute(2, 3, 0, 1), grid.shape[2]
        steps = torch.arange(cells, device=grid.device)
        corners = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)[:, :, None]
        centres = (logits[..., :2].sigmoid() + corners) * (side / cells)
        halves, objectness = logits[..., 2:4].exp() * sizes / 2, logits[..., 4].sigmoid()
        passing = (objectness >= _MIN_SCORE).nonzero(as_tuple=True)
        boxes.append(torch.cat([centres - halves, centres + halves], -1)[passing])
        scores.append(logits[..., 5:][passing].sigmoid() * objectness[passing][:, None])
    by_class = torch.cat(scores)
    priors, labels = (by_class >= _MIN_SCORE).nonzero(as_tuple=True)
    chosen = torch.cat(boxes)[priors]
    kept: Tensor = chosen[batched_nms(chosen, by_class[priors, labels], labels, _IOU)[:_KEPT]]
    return kept


def _post_processing(side: int, device: torch.device) -> None:
    """About 1% of the priors hold an object, of one or two classes."""
    grids = [torch.randn(1, 3, 5 + _CLASSES, side // s, side // s) for s in (32, 16, 8)]
    for grid in grids:
        grid[:, :, 2:4] /= 2
        grid[:, :, 4] = 3 * grid[:, :, 4] - 8
        grid[:, :, 5:] = 3 * grid[:, :, 5:] - 6
    grids = [grid.flatten(1, 2).to(device) for grid in grids]
    anchors = 10 + 200 * torch.rand(9, 2, device=device)
    ours = partial(
        roiserve_ops.select_from_grids,
        *(grids, anchors, (side, side)),
        min_score=_MIN_SCORE,
        iou_threshold=_IOU,
        pre_nms_top_n=_CONSIDERED,
        post_nms_top_n=_KEPT,
    )
    theirs, kept = partial(_in_pytorch, grids, anchors, side), ours()
    torch.testing.assert_close(kept.boxes[0, : kept.counts[0]], theirs(), atol=1e-3, rtol=0)
    # Twenty calls a turn, so that neither finds the caches as the other left them.
    turns = [lambda one=one: [one() for _ in range(20)] for one in (theirs, ours)]
    slow, fast = (time / 20 for time in median_milliseconds(turns, device, 21))
    print(f"| Post-processing at {side} | {slow:.3f} | {fast:.3f} | {slow / fast:.1f} |")


def _by_opencv(net: cv2.dnn.Net, size: tuple[int, int], photo: bytes) -> object:
    pixels = cv2.imdecode(np.frombuffer(photo, np.uint8), cv2.IMREAD_COLOR)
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


def _by_us(engine: Engine, photo: bytes) -> object:
    return engine.run([decode(photo, engine.sizing)])


def _whole(cfg: Path, photo: bytes, folder: Path, rounds: int) -> None:
    """From a JPEG's bytes to boxes. A `.cfg` with no `.weights` beside it gets seeded ones."""
    weights = cfg.with_suffix(".weights")
    weights = weights if weights.exists() else write_weights(cfg, folder / "seeded.weights")
    spec, detector = from_darknet(cfg, weights, None, None)
    save_model(folder, spec, detector)
    canvas, net = spec.preprocessing, cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    engines = [open_engine(str(folder), kind, "cpu", "fp32") for kind in ("torch", "onnxruntime")]
    rivals = [
        partial(_by_opencv, net, (canvas.width, canvas.height), photo),
        *(partial(_by_us, engine, photo) for engine in engines),
    ]
    turns = [lambda one=one: [one() for _ in range(3)] for one in rivals]
    slow, *ours = (time / 3 for time in median_milliseconds(turns, torch.device("cpu"), rounds))
    print(
        f"| {cfg.stem} at {canvas.width} | {slow:.1f} |",
        *(f"{t:.1f} | {slow / t:.2f} |" for t in ours),
    )


def main(
    photo: Path,
    cfgs: Annotated[list[Path] | None, typer.Argument()] = None,
    device: str = "cpu",
    rounds: int = 5,
) -> None:
    """Times are in milliseconds. `device` is for the post-processing."""
    keep_freed_memory()
    torch.manual_seed(0)
    cv2.setNumThreads(torch.get_num_threads())
    print(
        f"{describe(torch.device(device))}, OpenCV {cv2.__version__}\n| | PyTorch | Ours | Ratio |"
    )
    with torch.inference_mode():
        for side in (416, 608):
            _post_processing(side, torch.device(device))
    print("\n| | OpenCV | PyTorch engine | Ratio | ONNX Runtime engine | Ratio |")
    for cfg in cfgs or ():
        with tempfile.TemporaryDirectory() as folder:
            _whole(cfg, photo.read_bytes(), Path(folder), rounds)


typer.run(main)
