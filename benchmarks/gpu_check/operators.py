"""Each operator beside torchvision's, for each tuning variant, with host and device time apart."""

import time
from itertools import chain, islice
from statistics import median
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.results import DEVICE, IS_REHEARSAL, record
from benchmarks.operator_cases import (
    Case,
    Run,
    build_on_device,
    convolution_cases,
    mmcv_cases,
    torchvision_cases,
)
from roiserve.engines.engine import DTYPES
from roiserve.engines.hardware import choose_device
from roiserve_ops._native import kernels

_ROUNDS = 1 if IS_REHEARSAL else 7
_MAX_CASES = 2 if IS_REHEARSAL else None
_KERNELS = {  # by a word in a case's name
    "nms": "selection",
    "soft_select": "Soft-NMS",
    "deform_conv": "deformable convolution",
    "deform_pyramid": "deformable pooling",
}


class Times(NamedTuple):
    """The milliseconds of one call."""

    whole: float
    host: float
    """Until the call returns. That includes any wait for the device inside it."""
    device: float
    """The sum of its kernels and copies."""


def measure(run: Run) -> Times:
    wait = torch.cpu.synchronize if IS_REHEARSAL else torch.cuda.synchronize
    run()
    wholes, hosts = [], []
    for _ in range(_ROUNDS):
        wait()
        started = time.perf_counter()
        run()
        hosts.append(1000 * (time.perf_counter() - started))
        wait()
        wholes.append(1000 * (time.perf_counter() - started))
    with profile(activities=[ProfilerActivity.CPU if IS_REHEARSAL else ProfilerActivity.CUDA]) as p:
        run()
        wait()
    totals = p.key_averages().total_average()
    microseconds = totals.self_cpu_time_total if IS_REHEARSAL else totals.self_device_time_total
    # Zero means that the profiler cannot see this device, and NaN then shows in the results.
    return Times(median(wholes), median(hosts), microseconds / 1000 or float("nan"))


def compare(case: Case, precision: str) -> None:
    kernel = next((_KERNELS[word] for word in _KERNELS if word in case.name), "pooling")
    theirs = measure(case.theirs)
    for variant in kernels.variants().get(kernel, [""]):
        if variant:
            kernels.use_variant(kernel, variant)
        for layout, run in (("", case.ours), (", channels last", case.ours_channels_last)):
            if run is None:
                continue
            ours = measure(run)
            record(
                "Operators",
                case=case.name,
                kernel=kernel + layout,
                direction="backward" if case.name.endswith("backward") else "forward",
                precision=precision,
                variant=variant,
                speed=theirs.whole / ours.whole,
                device_speed=theirs.device / ours.device,
                host_speed=theirs.host / ours.host,
                **{f"{part}_ms": value for part, value in ours._asdict().items()},
                **{f"their_{part}_ms": value for part, value in theirs._asdict().items()},
            )
    for tuned, (default, *_) in kernels.variants().items():
        kernels.use_variant(tuned, default)


def main() -> None:
    device = choose_device(DEVICE)
    for precision in ("fp32", "fp16"):
        torch.manual_seed(0)
        dtype = DTYPES[precision]
        in_float32 = mmcv_cases() if dtype == torch.float32 else ()
        cases = chain(torchvision_cases(dtype), convolution_cases(dtype), in_float32)
        for case in islice(build_on_device(device, cases), _MAX_CASES):
            compare(case, precision)


if __name__ == "__main__":
    main()
