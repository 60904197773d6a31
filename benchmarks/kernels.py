"""Our operators beside torchvision's and ONNX Runtime's: python -m benchmarks.kernels

The rivals take turns in one process, with the same threads and allocator settings. torchvision
always gets NCHW, its faster layout. Its `ps_roi_pool` rounds boxes differently, but sums about as
many cells, and its `roi_pool` always writes an argmax. Where it lacks an operator, the rival is the
nearest work that it offers, whose NMS cannot stop early as ours does. The floor is the time that
the inputs' and outputs' bytes take at the speed of a large copy.
"""

from collections.abc import Iterator
from statistics import geometric_mean

import onnxruntime
import torch
import typer

from benchmarks.onnx_cases import PROVIDERS, in_onnx_runtime
from benchmarks.operator_cases import (
    Case,
    build_on_device,
    convolution_cases,
    other_cases,
    torchvision_cases,
)
from benchmarks.timing import copy_bandwidth, describe_machine, median_milliseconds
from roiserve.engines.hardware import choose_device
from roiserve.system.allocator import keep_freed_memory


def report(peer: str, cases: Iterator[Case], device: torch.device, rounds: int, only: str) -> None:
    bandwidth = copy_bandwidth(device)
    print(f"\n| Operator | {peer} | Ours | Ratio | Channels last | Ratio | Floor |")
    print("| --- |" + " ---: |" * 6)
    ratios = []
    for case in build_on_device(device, cases):
        if only not in case.name:
            continue
        theirs, *ours = median_milliseconds([run for run in case[2:] if run], device, rounds)
        ratios.append([theirs / ours[0], theirs / ours[-1]])
        cells = [cell for time in ours for cell in (f"{time:.3g}", f"{theirs / time:.1f}")]
        row = (case.name, f"{theirs:.4g}", *[*cells, "", ""][:4], f"{case.traffic / bandwidth:.2f}")
        print(f"| {' | '.join(row)} |", flush=True)
    if ratios:
        means = (f"{geometric_mean(column):.1f}" for column in zip(*ratios, strict=True))
        print("| Geometric mean | | | {} | | {} | |".format(*means))


def main(device: str = "cpu", rounds: int = 11, only: str = "", keep_memory: bool = True) -> None:
    """Times are in milliseconds. --only picks the rows whose name holds a text."""
    if keep_memory:
        keep_freed_memory()
    torch.manual_seed(0)
    where = choose_device(device)
    print(f"{describe_machine(where)}, onnxruntime {onnxruntime.__version__}")
    report("torchvision", torchvision_cases(), where, rounds, only)
    report("torchvision", convolution_cases(), where, rounds, only)
    report("Nearest", other_cases(), where, rounds, only)
    if PROVIDERS[where.type] in onnxruntime.get_available_providers():
        report("Built in", in_onnx_runtime(where), where, rounds, only)
    else:
        print(f"\nThis ONNX Runtime has no {PROVIDERS[where.type]}.")


if __name__ == "__main__":
    typer.run(main)
