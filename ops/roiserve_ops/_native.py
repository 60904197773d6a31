"""The way from tensors to the compiled kernels."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TORCH_LIBRARY = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
REBUILD = (
    "In a clone, run `make clean install`, which fetches nvcc if need be. "
    "Otherwise install again, with nvcc 12 or later on PATH."
)
NO_CUDA = f"the kernels were built without CUDA. {REBUILD}"

kernels: Any = importlib.import_module("roiserve_ops._kernels")
kernels.connect_to_torch(torch, TORCH_LIBRARY)


def run(name: str, first: Tensor, *others: object) -> None:
    """Runs a kernel on `first`'s device, and on CUDA in that device's current stream."""
    kernel = getattr(kernels, name)
    if not first.is_cuda:
        kernel(first, *others)
    elif not kernels.HAS_CUDA:
        raise RuntimeError(NO_CUDA)
    elif first.get_device() == torch.cuda.current_device():
        kernel(first, *others)
    else:
        with torch.cuda.device_of(first):  # restores the caller's device afterwards
            kernel(first, *others)


def uses_cuda_kernels(tensor: Tensor) -> bool:
    """The tests replace this where they run the CUDA kernels on an emulator."""
    return tensor.is_cuda
