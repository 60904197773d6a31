"""The threads that decode images."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

from PIL import Image

from roiserve.core.health import Health
from roiserve.core.images import Crop, DecodedImage, DecodeOptions, ImageSource, RawImage, Size
from roiserve.images.decoder import decode, decode_crop, decode_full_size
from roiserve.images.loader import OpenedImage, count_pages
from roiserve.images.preview import preview_jpeg
from roiserve.images.size_policy import SizePolicy
from roiserve.service.shared_counters import SharedCounters
from roiserve.system.resources import cores, memory_budget
from roiserve.system.threads import WatchedThreadPool

MAX_SMALL_PIXELS = 2_100_000
"""Just over a 1080p frame. An image of up to this size never waits for a larger one."""
_MAX_THREADS = 8
_SPARE_THREADS, _MAX_SLOW_PER_CALLER = 12, 4
_PEAK_BYTES_PER_PIXEL = 10  # an image, and a copy or two
_MAX_BYTES = 40_000_000 * _PEAK_BYTES_PER_PIXEL
_MAX_SMALL_FILE_BYTES = 8 << 20
_Decoded = TypeVar("_Decoded")
_ReservePixels = Callable[[int], AbstractContextManager[object]]


class PixelBudget:
    """Bounds the pixels that are being decoded at once.

    Images take turns in order. One that is over the budget goes alone.
    """

    def __init__(self, pixels: int, counters: SharedCounters | None = None) -> None:
        """With `counters`, each front end has a part, and only one at a time may go over it."""
        self._total = self._free = pixels // counters.front_ends if counters else pixels
        self._exclusive_lock = counters.exclusive_lock if counters else nullcontext
        self._head_of_line = threading.Lock()
        self._freed = threading.Condition()

    @contextmanager
    def reserve(self, pixels: int) -> Iterator[None]:
        is_over_budget, pixels = pixels > self._total, min(pixels, self._total)
        with (
            self._head_of_line,
            self._freed,
        ):  # small images must not slip past a large one for ever
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            with self._exclusive_lock() if is_over_budget else nullcontext():
                yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()


class _LargeImageError(Exception):
    """An image does not belong on the threads for small ones."""


class Decoders:
    """Decodes images off the event loop. Callers take turns.

    A large image can take seconds, and cannot be interrupted. So those have threads of their own,
    and a budget of pixels, and a small image never waits for one. A header cannot foretell every
    cost, so a small image that proves slow is left to finish while a spare thread takes its place.
    """

    def __init__(self, counters: SharedCounters | None, health: Health) -> None:
        count = min(cores(), _MAX_THREADS)
        self._small = WatchedThreadPool(count, "decode", health.set_stuck, _SPARE_THREADS)
        self._large = WatchedThreadPool(count, "decode large", health.set_stuck, low_priority=True)
        self._budget = PixelBudget(
            memory_budget(0.1, _MAX_BYTES) // _PEAK_BYTES_PER_PIXEL, counters
        )

    async def decode(
        self, image: ImageSource, sizing: SizePolicy, options: DecodeOptions, caller: Hashable
    ) -> DecodedImage:
        return await self._run(partial(decode, image, sizing, options), image, caller)

    async def read_size(self, image: ImageSource, options: DecodeOptions, caller: Hashable) -> Size:
        """The size that an image's header gives. No pixel is decoded."""
        if isinstance(image, RawImage):
            return image.size
        return await self._small.run(lambda: OpenedImage(image, options=options).size, caller)

    async def decode_full_size(
        self, image: ImageSource, options: DecodeOptions, caller: Hashable
    ) -> Image.Image:
        return await self._run(partial(decode_full_size, image, options), image, caller)

    async def decode_crop(
        self, image: Image.Image, crop: Crop, sizing: SizePolicy, caller: Hashable
    ) -> DecodedImage:
        threads = self._small if crop.size.area <= MAX_SMALL_PIXELS else self._large
        return await threads.run(partial(decode_crop, image, crop, sizing), caller)

    async def count_pages(self, image: ImageSource, caller: Hashable) -> int:
        return await self._small.run(partial(count_pages, image), caller)

    async def preview(
        self, image: ImageSource, options: DecodeOptions, max_side: int, caller: Hashable
    ) -> bytes:
        return await self._run(partial(preview_jpeg, image, options, max_side), image, caller)

    def close(self) -> None:
        self._small.close()
        self._large.close()

    async def _run(
        self, work: Callable[[_ReservePixels], _Decoded], image: ImageSource, caller: Hashable
    ) -> _Decoded:
        is_large_file = isinstance(image, bytes) and len(image) > _MAX_SMALL_FILE_BYTES
        if not is_large_file:
            with suppress(_LargeImageError):
                require_small = partial(self._require_small, caller)
                return await self._small.run(partial(work, require_small), caller)
        return await self._large.run(partial(work, self._budget.reserve), caller)

    def _require_small(self, caller: Hashable, pixels: int) -> AbstractContextManager[object]:
        """A caller whose images keep proving slow would otherwise take every spare thread."""
        if (
            pixels > MAX_SMALL_PIXELS
            or self._small.count_slow_tasks(caller) >= _MAX_SLOW_PER_CALLER
        ):
            raise _LargeImageError
        return nullcontext()
