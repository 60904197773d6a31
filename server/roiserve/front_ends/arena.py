"""The shared memory in which a front end's decoded images wait for the engine."""

import mmap
from bisect import insort
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roiserve.core.errors import QueueFullError
from roiserve.system.shared_memory import create_shared_file

_KEPT_BYTES = 64 << 20  # beyond this, freed pages go back to the kernel


def create_arena(size: int) -> int:
    """Returns a file descriptor, for both processes to map."""
    return create_shared_file("roiserve-pixels", size)


class Arena:
    """The front end's side, which decides what lies where. Each image takes the first gap."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._lengths: dict[int, int] = {}  # of the blocks in use, by offset
        self._free_list = [(0, len(self._memory))]  # starts and ends, in order

    def store(self, pixels: NDArray[Any]) -> int:
        """Copies the pixels in, and returns their offset."""
        length = -(-pixels.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        for index, (start, end) in enumerate(self._free_list):
            if end - start >= length:
                if end - start > length:
                    self._free_list[index] = (start + length, end)
                else:
                    del self._free_list[index]
                self._lengths[start] = length
                np.ndarray(pixels.shape, pixels.dtype, self._memory, start)[...] = pixels
                return start
        raise QueueFullError("the queue has no room for the pixels; try again later")

    def free(self, offset: int) -> None:
        start, end = offset, offset + self._lengths.pop(offset)
        if start >= _KEPT_BYTES:
            self._memory.madvise(mmap.MADV_REMOVE, start, end - start)
        for gap in [gap for gap in self._free_list if gap[1] == start or gap[0] == end]:
            self._free_list.remove(gap)
            start, end = min(start, gap[0]), max(end, gap[1])
        insort(self._free_list, (start, end))
