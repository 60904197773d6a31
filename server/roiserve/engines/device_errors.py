"""Tells apart the failures that a server must treat differently."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from roiserve.core.errors import DeviceFailure, DeviceMemoryError

# Only PyTorch's CUDA allocator has an exception type for this.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|bad_alloc|ALLOC(ATION)?_FAILED"
    r"|Failed to allocate memory|Available memory of \d+ is smaller"
)


@contextmanager
def translate_device_errors(device: torch.device) -> Iterator[None]:
    """Raises `DeviceFailure` or `DeviceMemoryError` in place of the libraries' own errors."""
    try:
        yield
    except Exception as error:
        if device.type == "cuda":
            _require_working(device)
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            traceback.clear_frames(error.__traceback__)  # they hold the tensors that did fit
            raise DeviceMemoryError(f"{device} is out of memory") from None
        raise


def _require_working(device: torch.device) -> None:
    """After a fatal CUDA error, every later call fails too."""
    try:
        torch.cuda.default_stream(device).synchronize()
    except RuntimeError as error:
        raise DeviceFailure(f"{device} has failed: {str(error).splitlines()[0]}") from error
