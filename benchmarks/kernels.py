"""Our operators beside torchvision's, at a detector's shapes: python -m benchmarks.kernels"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision.ops
import typer
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder

import roiserve_ops
from benchmarks.timing import describe, median_milliseconds
from roiserve.allocator import keep_freed_memory
from roiserve.engines.hardware import choose_device

HEIGHT, WIDTH, STRIDE = 800, 1216, 16


class Case(NamedTuple):
    name: str
    theirs: Callable[[], object]
    ours: Callable[[], object]
    ours_channels_last: Callable[[], object] | None = None


def boxes_in_image(count: int) -> Tensor:
    """Sides from 32 to 512 pixels, evenly on a log scale, as proposals have."""
    sides = 32 * 16 ** torch.rand(count, 1) * 2 ** (torch.rand(count, 2) - 0.5)
    corners = torch.rand(count, 2) * (torch.tensor([WIDTH, HEIGHT]) - sides)
    return torch.cat([corners, corners + sides], dim=1)


def forward(operator: Callable[..., Tensor], maps: Tensor) -> Callable[[], object]:
    return partial(operator, maps)


def backward(operator: Callable[..., Tensor], maps: Tensor) -> Callable[[], object]:
    maps = maps.detach().requires_grad_()
    pooled = operator(maps)
    return partial(torch.autograd.grad, pooled, maps, torch.randn_like(pooled), retain_graph=True)


def pooling_cases() -> Iterator[Case]:
    rois = torch.nn.functional.pad(boxes_in_image(300), (1, 0))
    shared: dict[str, Any] = {"boxes": rois, "output_size": 7, "spatial_scale": 1 / STRIDE}
    for name, own in (("ps_roi_pool", {}), ("ps_roi_align", {"sampling_ratio": 2})):
        theirs, ours = (
            partial(getattr(library, name), **shared, **own)
            for library in (torchvision.ops, roiserve_ops)
        )
        for classes in (21, 81):
            maps = torch.randn(1, classes * 49, HEIGHT // STRIDE, WIDTH // STRIDE)
            channels_last = maps.contiguous(memory_format=torch.channels_last)
            for way in (forward, backward):
                runs = (way(theirs, maps), way(ours, maps), way(ours, channels_last))
                yield Case(f"`{name}` {way.__name__}, {classes} classes", *runs)


def selection_cases() -> Iterator[Case]:
    boxes, scores, labels = boxes_in_image(6000), torch.rand(6000), torch.randint(20, (6000,))
    for name, title, arguments in (
        ("nms", "6,000 boxes", (boxes, scores, 0.7)),
        ("batched_nms", "6,000 boxes in 20 classes", (boxes, scores, labels, 0.5)),
    ):
        theirs, ours = (
            partial(getattr(library, name), *arguments)
            for library in (torchvision.ops, roiserve_ops)
        )
        yield Case(f"`{name}`, {title}", theirs, ours)

    anchors = boxes_in_image(HEIGHT * WIDTH // STRIDE**2 * 9)
    logits, deltas = torch.randn(2, len(anchors)), torch.randn(2, len(anchors), 4) / 5
    sizes = torch.tensor([[HEIGHT, WIDTH]] * 2).float()
    coder = BoxCoder((1.0, 1.0, 1.0, 1.0))

    def their_proposals(before: int) -> list[Tensor]:
        proposals = []
        for best, indices, moves in zip(*logits.topk(before), deltas, strict=True):
            moved = coder.decode_single(moves[indices], anchors[indices])
            moved = torchvision.ops.clip_boxes_to_image(moved, (HEIGHT, WIDTH))
            proposals.append(moved[torchvision.ops.nms(moved, best, 0.7)[:300]])
        return proposals

    propose = partial(roiserve_ops.propose, logits, deltas, anchors, sizes, iou_threshold=0.7)
    for before in (1000, 6000):
        yield Case(
            f"`propose`, 2 images, {len(anchors):,} to {before:,} to 300",
            partial(their_proposals, before),
            partial(propose, pre_nms_top_n=before, post_nms_top_n=300),
        )


def main(device: str = "cpu", rounds: int = 21) -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    where = choose_device(device)
    print(describe(where), end="\n\n")
    print("| Operator | torchvision, ms | Ours, ms | Ratio | Channels last, ms | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with where:
        cases = [*pooling_cases(), *selection_cases()]
    for name, *runs in cases:
        theirs, *ours = median_milliseconds([run for run in runs if run], where, rounds)
        cells = [cell for time in ours for cell in (f"{time:.2f}", f"{theirs / time:.1f}")]
        print(f"| {name} | {theirs:.2f} | {' | '.join([*cells, '', ''][:4])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
