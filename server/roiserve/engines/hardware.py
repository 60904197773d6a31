"""Which device to run on, and its memory."""

import gc
import logging
import re
from collections.abc import Callable
from functools import partial

import torch

from roiserve.core.errors import ModelError
from roiserve.engines.gpu_diagnosis import diagnose_gpu, host_has_gpu
from roiserve.engines.streams import pause_launches
from roiserve.system.allocator import trim_heap

_log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """The device that `name` stands for: auto, cpu, cuda or cuda:N."""
    if name == "auto":
        if not host_has_gpu():
            return torch.device("cpu")
        # If CUDA does not start, all GPUs have the first one's problem.
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 1):
            if not (problem := diagnose_gpu(index)):
                return torch.device("cuda", index)
            _log.warning("Not using cuda:%d: %s", index, problem)
        return torch.device("cpu")
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise ModelError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index = int(match[1] or 0)
    if problem := diagnose_gpu(index):
        raise ModelError(f"cannot use {name}: {problem} To use the CPU, pass --device cpu.")
    return torch.device("cuda", index)


def choose_devices(names: str) -> list[torch.device]:
    """The devices in `names`, which is one name, or several GPUs with commas between."""
    devices = [choose_device(name.strip()) for name in names.split(",")]
    if len(devices) > 1 and len({device for device in devices if device.type == "cuda"}) < len(
        devices
    ):
        raise ModelError(f"several devices must all be different GPUs, unlike {names}")
    return devices


def set_gpu_memory_limit(devices: list[torch.device], mebibytes: int) -> None:
    """Limits the memory of all this process's tensors, on each of the GPUs."""
    for device in (device for device in devices if device.type == "cuda"):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (mebibytes << 20) / total), device)


def gpu_memory_limit(device: torch.device) -> int:
    """The bytes of a GPU's memory that this process may use."""
    total: int = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))


def free_gpu_bytes(device: torch.device) -> int:
    """The bytes that this process could still take from a GPU."""
    free_on_device, _ = torch.cuda.mem_get_info(device)
    return min(free_on_device, gpu_memory_limit(device) - torch.cuda.memory_reserved(device))


def gpu_memory(device: str) -> dict[str, Callable[[], int]]:
    """Gauges of PyTorch's allocator, in bytes. None of them waits for the device."""
    torch_device = torch.device(device)
    if torch_device.type != "cuda" or not torch.cuda.is_available():
        return {}
    return {
        "allocated": partial(torch.cuda.memory_allocated, torch_device),
        "reserved": partial(torch.cuda.memory_reserved, torch_device),
        "limit": partial(gpu_memory_limit, torch_device),
    }


def release_memory() -> None:
    """Hands back what a model that is no longer served held, and what loading one left behind."""
    with pause_launches():  # neither a graph nor its memory may be freed during a capture
        gc.collect()
        torch.cuda.empty_cache()
    trim_heap()
