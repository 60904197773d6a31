"""The way from tensors to the compiled kernels."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

TORCH_LIBRARY = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
NO_CUDA = (
    "the kernels were built without CUDA. Put nvcc 12 or later on PATH and install again "
    "(in a clone: make clean install)."
)

kernels: Any = importlib.import_module("roiserve_ops._kernels")
kernels.use_torch_threads(TORCH_LIBRARY)


def run(name: str, first: Tensor, *others: object) -> None:
    """Runs a kernel for `first`'s dtype and device. Tensors must be contiguous."""
    typed = kernels.float64 if first.dtype == torch.float64 else kernels.float32
    kernel, arguments = getattr(typed, name), _exported((first, *others))
    stream = current_stream(first.device)
    if stream is None:
        kernel(None, *arguments)
        return
    if not kernels.HAS_CUDA:
        raise RuntimeError(NO_CUDA)

    # Freed on return. PyTorch reuses memory in stream order, so the queued work is still safe.
    scratch: list[Tensor] = []

    def allocate(size: int) -> int:
        scratch.append(torch.empty(size, dtype=torch.uint8, device=first.device))
        return scratch[-1].data_ptr()

    with torch.cuda.device_of(first):  # restores the caller's device afterwards
        deterministic = torch.are_deterministic_algorithms_enabled()
        kernel((first.get_device(), stream, allocate, deterministic), *arguments)


def current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def _exported(values: tuple[object, ...]) -> list[object]:
    exported = list(values)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            # Unlike `Tensor.__dlpack__`, this never makes one stream wait for another.
            exported[index] = to_dlpack(value)
        elif isinstance(value, tuple):
            exported[index] = _exported(value)
    return exported
