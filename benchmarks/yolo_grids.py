"""YOLO's post-processing beside the same steps in PyTorch: python -m benchmarks.yolo_grids"""

from collections.abc import Sequence
from functools import partial

import torch
import typer
from torch import Tensor
from torchvision.ops import batched_nms

import roiserve_ops
from benchmarks.timing import describe, median_milliseconds
from roiserve.allocator import keep_freed_memory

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


def _race(side: int, device: torch.device) -> None:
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
    print(f"| {side} | {slow:.3f} | {fast:.3f} | {slow / fast:.1f} |")


def main(device: str = "cpu") -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    print(f"{describe(torch.device(device))}\n| Side | PyTorch, ms | Ours | Ratio |")
    with torch.inference_mode():
        for side in (416, 608):
            _race(side, torch.device(device))


typer.run(main)
