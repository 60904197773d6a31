"""Tells apart the failures that a server must treat differently."""

import re
import traceback
from contextlib import ContextDecorator

import torch

from roiserve.core.errors import DeviceFailure, DeviceMemoryError

# Only PyTorch's CUDA allocator has an exception type for this.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|bad_alloc|ALLOC(ATION)?_FAILED"
    r"|Failed to allocate memory|Available memory of \d+ is smaller"
)


class translate_device_errors(ContextDecorator):
    """Raises `DeviceFailure` or `DeviceMemoryError` in place of the libraries' own errors."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        if self._device.type == "cuda":
            self._require_working()
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            traceback.clear_frames(error.__traceback__)  # they hold the tensors that did fit
            raise DeviceMemoryError(f"{self._device} is out of memory") from None

    def _require_working(self) -> None:
        """After a fatal CUDA error, every later call fails too."""
        try:
            torch.cuda.default_stream(self._device).synchronize()
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise DeviceFailure(f"{self._device} has failed: {cause}") from error
