"""Keeps freed tensors' memory in the process."""

import ctypes
import platform
import time

from roiserve.system.resources import memory_budget

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MAX_KEPT_BYTES = 1 << 30
_LARGE_BLOCK_BYTES = 4 << 20
_RELIEF_SECONDS = 5
_TRIM_SECONDS = 0.25


def keep_freed_memory() -> None:
    """Stops glibc from returning each large tensor to the kernel, only to fault it in again."""
    if not _is_glibc():
        return
    mallopt, kept = ctypes.CDLL(None).mallopt, _kept_bytes()
    mallopt(_M_MMAP_THRESHOLD, kept)
    mallopt(_M_TRIM_THRESHOLD, kept)
    # Other threads' arenas are made of 64 MiB heaps, which are unmapped whatever the thresholds.
    mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Returns the heap's holes to the kernel, as after loading, whose temporaries are large."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Undoes `keep_freed_memory` while memory is under pressure.

    In a flood of uploads, small buffers split the holes that large messages leave, and the heap
    would grow to twice what is in use. So large blocks are mapped apart, and holes are given back.
    """

    def __init__(self) -> None:
        self._can_act = _is_glibc()
        self._ends_at = self._next_trim_at = 0.0

    def update(self, is_under_pressure: bool) -> None:
        if is_under_pressure and self._can_act:
            if not self._ends_at:
                ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
            self._ends_at = time.monotonic() + _RELIEF_SECONDS
        elif self._ends_at and time.monotonic() > self._ends_at:
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _kept_bytes())
            self._ends_at = 0.0
        if self._ends_at and time.monotonic() > self._next_trim_at:
            trim_heap()
            self._next_trim_at = time.monotonic() + _TRIM_SECONDS


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _kept_bytes() -> int:
    return memory_budget(0.125, _MAX_KEPT_BYTES)
