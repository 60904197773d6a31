"""What one eager call costs the host, beside torchvision's: python -m benchmarks.call_overhead

The tensors are tiny, so the kernels take almost none of the time.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean, median
from types import ModuleType

import torch
import torchvision
import typer
from torch import Tensor

import roiserve_ops
from benchmarks.timing import describe_machine
from roiserve.engines.hardware import choose_device

Run = Callable[[], object]
_POOLING = ("roi_pool", "roi_align", "ps_roi_pool", "ps_roi_align")
_CALLS_PER_ROUND = 200


def cases(library: ModuleType, device: torch.device) -> Iterator[tuple[str, Run]]:
    """Each operator that both libraries have, forward and with its backward pass."""
    maps = torch.randn(1, 4, 4, 4, device=device)
    rois = torch.tensor([[0.0, 0, 0, 3, 3], [0, 1, 1, 3, 2]], device=device)
    for name in _POOLING:
        pool = partial(getattr(library, name), boxes=rois, output_size=2)
        yield f"`{name}`", partial(pool, maps)
        yield f"`{name}`, with its backward pass", _with_backward(pool, maps)
    boxes, scores = rois[:, 1:].contiguous(), torch.rand(2, device=device)
    yield "`nms`", partial(library.nms, boxes, scores, 0.5)
    yield "`batched_nms`", partial(library.batched_nms, boxes, scores, scores.long(), 0.5)


def _with_backward(pool: Callable[[Tensor], Tensor], maps: Tensor) -> Run:
    leaf, grad = maps.clone().requires_grad_(), pool(maps)
    return lambda: torch.autograd.grad(pool(leaf), leaf, grad)


def host_microseconds(run: Run, device: torch.device) -> float:
    """The mean time until a call returns. A GPU may still be working then."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    started = time.perf_counter()
    for _ in range(_CALLS_PER_ROUND):
        run()
    return 1e6 * (time.perf_counter() - started) / _CALLS_PER_ROUND


def measure(device: torch.device, rounds: int) -> Iterator[tuple[str, float, float]]:
    """Each case's name, and torchvision's and our median microseconds. The two take turns."""
    both = zip(cases(torchvision.ops, device), cases(roiserve_ops, device), strict=True)
    for (name, theirs), (_, ours) in both:
        times = [[host_microseconds(run, device) for run in (theirs, ours)] for _ in range(rounds)]
        their_times, our_times = zip(*times, strict=True)
        yield name, median(their_times), median(our_times)


def main(device: str = "cpu", rounds: int = 21) -> None:
    """Times are in microseconds."""
    where, ratios = choose_device(device), []
    print(f"{describe_machine(where)}\n\n| Operator | torchvision | Ours | Ours over theirs |")
    print("| --- | ---: | ---: | ---: |")
    for name, theirs, ours in measure(where, rounds):
        ratios.append(ours / theirs)
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |")
    print(f"| Geometric mean | | | {geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    typer.run(main)
