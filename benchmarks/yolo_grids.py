"""YOLO's post-processing beside the same steps in PyTorch: python -m benchmarks.yolo_grids"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import typer
from torch import Tensor
from torchvision.ops import batched_nms

import roiserve_ops
from benchmarks.onnx_cases import one_node
from benchmarks.operator_cases import Run
from benchmarks.timing import describe_machine, median_milliseconds
from roiserve.system.allocator import keep_freed_memory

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


def _compare_speed(side: int, mean_objectness: float, device: torch.device) -> None:
    """A prior that holds an object has one or two classes."""
    grids = [torch.randn(1, 3, 5 + _CLASSES, side // s, side // s) for s in (32, 16, 8)]
    for grid in grids:
        grid[:, :, 2:4] /= 2
        grid[:, :, 4] = 3 * grid[:, :, 4] + mean_objectness
        grid[:, :, 5:] = 3 * grid[:, :, 5:] - 6
    objects = sum(int((grid[:, :, 4].sigmoid() >= _MIN_SCORE).sum()) for grid in grids)
    grids = [grid.flatten(1, 2).to(device) for grid in grids]
    anchors = 10 + 200 * torch.rand(9, 2, device=device)
    settings: dict[str, Any] = {
        "canvas": [side, side],
        "centre_scales": [1.0] * 3,
        "min_score": _MIN_SCORE,
        "iou_threshold": _IOU,
        "pre_nms_top_n": _CONSIDERED,
        "post_nms_top_n": _KEPT,
    }
    theirs = partial(_in_pytorch, grids, anchors, side)
    ours = partial(roiserve_ops.select_from_grids, grids, anchors, **settings)
    kept = ours()
    torch.testing.assert_close(kept.boxes[0, : kept.counts[0]], theirs(), atol=1e-3, rtol=0)
    rivals: list[Run] = [theirs, ours]
    if device.type == "cpu":
        inputs = [anchors, torch.ones(1, _CLASSES, dtype=torch.int64), *grids]
        rivals.append(one_node(device, "roiserve.select_from_grids", inputs, 4, **settings))
    # Twenty calls a turn, so that none finds the caches as another left them.
    turns = [lambda rival=rival: [rival() for _ in range(20)] for rival in rivals]
    slow, *fast = (time / 20 for time in median_milliseconds(turns, device, 51))
    print(f"| {side} | {objects} | {slow:.2f} |", *(f"{t:.3f} | {slow / t:.1f} |" for t in fast))


def main(device: str = "cpu") -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    print(describe_machine(torch.device(device)))
    print("| Side | Priors that pass | PyTorch, ms | Ours | Ratio | In ONNX Runtime | Ratio |")
    with torch.inference_mode():
        for side, mean_objectness in product((416, 608), (-9.5, -8)):
            _compare_speed(side, mean_objectness, torch.device(device))


typer.run(main)
