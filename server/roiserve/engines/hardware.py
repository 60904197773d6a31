"""Which device and precision to run on."""

import gc
import logging
import re
from collections.abc import Callable
from functools import partial

import torch

from roiserve.errors import ModelError
from roiserve_ops._native import NO_CUDA, kernels

_log = logging.getLogger(__name__)
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = {dtype: name for name, dtype in _DTYPES.items()}


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N."""
    if name == "auto":
        if torch.cuda.is_available() and not kernels.HAS_CUDA:
            _log.warning("Not using the GPU: %s", NO_CUDA)
        name = "cuda" if torch.cuda.is_available() and kernels.HAS_CUDA else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise ModelError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise ModelError(
            f"cannot use {name}: PyTorch finds {count} CUDA devices. Check `nvidia-smi` and "
            f"CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    if not kernels.HAS_CUDA:
        raise ModelError(f"cannot use {name}: {NO_CUDA}")
    return torch.device("cuda", index)


def choose_devices(names: str) -> list[torch.device]:
    """`names` is one name, or several GPUs with commas between."""
    devices = [choose_device(name.strip()) for name in names.split(",")]
    if len(devices) > 1 and len({one for one in devices if one.type == "cuda"}) < len(devices):
        raise ModelError(f"several devices must all be different GPUs, unlike {names}")
    return devices


def cap_memory(devices: list[torch.device], mebibytes: int) -> None:
    """For all of this process's tensors, on each of the GPUs."""
    for device in (one for one in devices if one.type == "cuda"):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (mebibytes << 20) / total), device)


def memory_cap(device: torch.device) -> int:
    """In bytes."""
    total: int = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))


def gpu_memory(device: str) -> dict[str, Callable[[], int]]:
    """Gauges of PyTorch's allocator, in bytes. None of them waits for the device."""
    where = torch.device(device)
    if where.type != "cuda" or not torch.cuda.is_available():
        return {}
    return {
        "allocated": partial(torch.cuda.memory_allocated, where),
        "reserved": partial(torch.cuda.memory_reserved, where),
        "limit": partial(memory_cap, where),
    }


def release_memory() -> None:
    """Hands back what a model that is no longer served held on the GPUs."""
    gc.collect()
    torch.cuda.empty_cache()


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`precision` is auto, fp32, fp16 or bf16."""
    if device.type == "cuda":
        return _DTYPES["fp16" if precision == "auto" else precision]
    if precision == "auto":  # bfloat16 is slower than float32 wherever it is emulated
        return torch.bfloat16 if _cpu_multiplies_bfloat16() else torch.float32
    if precision == "fp16":
        raise ModelError("fp16 needs a CUDA device: on a CPU, use fp32 or bf16")
    return _DTYPES[precision]


def _cpu_multiplies_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
