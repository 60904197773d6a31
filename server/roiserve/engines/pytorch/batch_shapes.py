"""Which shapes of batch a GPU is prepared for, and which to prepare next.

cuDNN plans for each shape, and a graph holds one. So a batch is padded to one of a few sizes.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from roiserve.core.images import Size

_SIZES_BEFORE_READY = (1, 4)  # and the largest
_MAX_SHAPES = 200  # each graph takes some of the driver's memory


class BatchShape(NamedTuple):
    images: int
    canvas: Size


def padded_batch_sizes(max_batch_size: int) -> list[int]:
    """The powers of two and the sizes halfway between, up to the limit: 1, 2, 3, 4, 6, 8, 12..."""
    doublings = range(max_batch_size.bit_length())
    sizes = {1, *(size << doubling for size in (2, 3) for doubling in doublings)}
    return sorted({min(size, max_batch_size) for size in sizes})


class WarmUpSchedule:
    """The order in which shapes are prepared.

    The commonest come before the server is ready. After that, a shape that a batch has needed goes
    before the next batch, and the other likely ones wait until the GPU is idle.
    """

    def __init__(
        self, max_batch_size: int, largest: Size, common: Sequence[Size], likely: Sequence[Size]
    ) -> None:
        """The last three are canvases. The largest goes first, so that the rest fit its memory."""
        self._sizes = padded_batch_sizes(max_batch_size)
        largest_first = self._sizes[::-1]
        first_sizes = [n for n in largest_first if n in (*_SIZES_BEFORE_READY, max_batch_size)]
        self._urgent = deque([BatchShape(max_batch_size, largest)])
        self._urgent += (BatchShape(size, canvas) for size in first_sizes for canvas in common)
        self._when_idle = deque(BatchShape(n, canvas) for n in largest_first for canvas in likely)
        self._requested = set(self._urgent)
        self.prepared: set[BatchShape] = set()

    def padded(self, images: int, canvas: Size) -> BatchShape:
        """The smallest shape that could ever hold such a batch."""
        return BatchShape(next((size for size in self._sizes if size >= images), images), canvas)

    def choose(self, images: int, canvas: Size) -> BatchShape:
        """The shape to run a batch in: the smallest prepared one that holds it, if there is any.

        If a better one could be prepared, that becomes urgent.
        """
        best = self.padded(images, canvas)
        if best in self.prepared or best.images not in self._sizes:
            return best
        if best not in self._requested and len(self.prepared) < _MAX_SHAPES:
            self._requested.add(best)
            self._urgent.append(best)
        larger = (BatchShape(size, canvas) for size in self._sizes if size > images)
        return next((shape for shape in larger if shape in self.prepared), best)

    def pop_next(self, is_idle: bool) -> BatchShape | None:
        """The next shape to prepare. Only one thread may call this."""
        for waiting in (self._urgent, self._when_idle) if is_idle else (self._urgent,):
            while waiting:
                if (shape := waiting.popleft()) not in self.prepared:
                    return shape
        return None
