"""Max-min fairness among callers who each hold a slot for a long time.

`RoundRobinQueue` orders short tasks, and does not know what a caller already holds.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable


class FairSemaphore:
    """A freed slot goes to the waiting caller who holds the fewest. Used from one event loop."""

    def __init__(self, count: float) -> None:
        self._count = count
        self._held = Counter[Hashable]()
        self._waiting: dict[asyncio.Future[None], Hashable] = {}  # oldest first

    async def acquire(self, caller: Hashable) -> None:
        granted = asyncio.Future[None]()
        self._waiting[granted] = caller
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self._waiting.pop(granted, None)
            if not granted.cancelled():  # the slot came just as its caller left
                self.release(caller)
            raise

    def release(self, caller: Hashable) -> None:
        self._held -= Counter([caller])
        self._grant(last_holder=caller)

    def should_yield(self, caller: Hashable) -> bool:
        """Whether someone who holds fewer slots than this caller is waiting."""
        return any(self._held[other] < self._held[caller] for other in self._waiting.values())

    def _grant(self, last_holder: Hashable = None) -> None:
        """Among equals, the caller `last_holder` goes last, since it has just had its turn."""

        def rank(granted: asyncio.Future[None]) -> tuple[int, bool]:
            return self._held[self._waiting[granted]], self._waiting[granted] == last_holder

        while self._waiting and self._held.total() < self._count:
            granted = min(self._waiting, key=rank)
            caller = self._waiting.pop(granted)
            if not granted.cancelled():
                self._held[caller] += 1
                granted.set_result(None)
