"""What the mock has counted, for use in a process that runs over it."""

import ctypes
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

VIOLATION_PREFIX = "mock CUDA violation: "
"""Comes before each violation on stderr."""


@dataclass
class Counts:
    launches: int
    """Kernels and memsets outside graphs. A call of cuDNN, cuBLAS or nvJPEG is one."""
    copies: int
    """Outside graphs, in any direction."""
    pageable_copies: int
    """Those of `copies` with host memory that is not pinned. On a card they may block."""
    captures: int
    replays: int
    graphs: int
    """Those that are instantiated, and not yet destroyed."""
    synchronisations: int
    """Waits for a stream, an event or a device, and calls of the blocking `cudaMemcpy`."""
    thread_synchronisations: int
    """Those that the calling thread made."""
    cudnn_plans: int

    # These count work when it runs, eagerly or in a replay, and not when it is captured.
    convolution_flops: int
    """cuDNN's, transposed ones too. A multiply-add is two."""
    gemm_flops: int
    uploaded_bytes: int
    downloaded_bytes: int
    kernels: Counter[str]
    """By C++ name, or as "cuDNN", "cuBLAS" and "nvJPEG"."""

    allocations: int
    """Calls of `cudaMalloc` that gave memory."""
    frees: int
    """Calls of `cudaFree`. On a card each one waits for the device."""
    pinned_bytes: int
    device_bytes: list[int]
    """In use on each device, which includes PyTorch's cache."""
    peak_device_bytes: list[int]
    contexts: set[int]
    """The devices that have one."""
    violations: list[str]

    @property
    def flops(self) -> int:
        return self.convolution_flops + self.gemm_flops


def is_over_mock() -> bool:
    return hasattr(ctypes.CDLL(None), "mock_cuda_counts")


def snapshot() -> Counts:
    """The counts since the process began."""
    return _read(peaks=0)


@contextmanager
def counting() -> Iterator[Counts]:
    """Gives the change in each count over a block, to be read once the block has ended.

    `peak_device_bytes` is no change: it is the most that was in use during the block.
    """
    peaks, before = _mock().mock_cuda_new_peaks(), snapshot()
    change = object.__new__(Counts)  # with no fields, so that an early reading fails
    try:
        yield change
    finally:
        after = _read(peaks)
        for name, value in vars(after).items():
            if not isinstance(value, list):
                setattr(change, name, value - getattr(before, name))
        pairs = zip(after.device_bytes, before.device_bytes, strict=True)
        change.device_bytes = [now - then for now, then in pairs]
        change.peak_device_bytes = after.peak_device_bytes
        change.violations = after.violations[len(before.violations) :]


def violations_in(log: str) -> list[str]:
    """The violations that another process printed."""
    lines = [line for line in log.splitlines() if VIOLATION_PREFIX in line]
    return [line.partition(VIOLATION_PREFIX)[2] for line in lines]


def _mock() -> ctypes.CDLL:
    if not is_over_mock():
        raise RuntimeError("this process is not over the mock of CUDA")
    mock = ctypes.CDLL(None)
    mock.mock_cuda_counts.restype = ctypes.c_char_p
    return mock


def _read(peaks: int) -> Counts:
    fields = json.loads(_mock().mock_cuda_counts(peaks))
    fields |= {"kernels": Counter(fields["kernels"]), "contexts": set(fields["contexts"])}
    return Counts(**fields)
