"""Timing that is fair on a shared machine."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import torch
import torchvision


def median_milliseconds(
    rivals: Sequence[Callable[[], object]], device: torch.device, rounds: int
) -> list[float]:
    """The rivals take turns, so that a slow spell hits them alike. The first round is dropped."""
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(1 + rounds):
        for rival, own in zip(rivals, times, strict=True):
            started = time.perf_counter()
            rival()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            own.append(1000 * (time.perf_counter() - started))
    return [median(own[1:]) for own in times]


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a millisecond, by a copy too large for any cache."""
    source, target = torch.ones(2, 2**26, device=device)
    (time,) = median_milliseconds([lambda: target.copy_(source)], device, 9)
    return float(2 * source.nbytes / time)


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = (
            f"{named[1] if named else platform.machine()}, "
            f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        )
    return f"{hardware}; torch {torch.__version__}, torchvision {torchvision.__version__}"
