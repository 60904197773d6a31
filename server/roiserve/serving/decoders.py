"""The threads that decode one model's images."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from roiserve.images.decoding import DecodedImage, decode
from roiserve.images.opening import Source
from roiserve.images.sizing import Sizing
from roiserve.resources import cores, share_of_memory

_MAX_THREADS = 8
_BYTES_A_PIXEL = 10  # a picture, and a copy or two
_MOST_BYTES = 40_000_000 * _BYTES_A_PIXEL


class PixelBudget:
    """Images take turns in order. One that is over the budget goes alone."""

    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._turn = threading.Lock()
        self._freed = threading.Condition()

    @contextmanager
    def room_for(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, self._total)
        with self._turn, self._freed:  # small images must not slip past a large one for ever
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()


class Decoders:
    def __init__(self) -> None:
        threads = min(cores(), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(threads, "decode")
        self._budget = PixelBudget(share_of_memory(0.1, _MOST_BYTES) // _BYTES_A_PIXEL)

    async def decode(self, image: Source, sizing: Sizing) -> DecodedImage:
        held = [image]
        try:
            return await asyncio.wrap_future(self._threads.submit(self._decode, held, sizing))
        finally:  # a cancelled call stays in the pool's queue, where admission no longer counts it
            held.clear()

    def _decode(self, held: list[Source], sizing: Sizing) -> DecodedImage:
        return decode(held.pop(), sizing, self._budget.room_for)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
