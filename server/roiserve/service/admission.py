"""Bounds the requests that are in the server for one model, in number and in bytes."""

import asyncio
from collections import deque
from collections.abc import Hashable
from types import TracebackType
from typing import NamedTuple

from roiserve.core.errors import QueueFullError, Refusal, TooLargeError
from roiserve.service.shared_counters import SharedUsage, Usage
from roiserve.system.interruption import Interruptible

LARGE_BYTES = 2 << 20
"""A message of more than this gives way to smaller ones when memory is short."""
_FRACTION_KEPT_FOR_SMALL = 1 / 8
# Large messages are copied and decoded whole, which takes memory beyond what is counted here.
_FRACTION_FOR_LARGE_MESSAGES, _MIN_BYTES_FOR_LARGE_MESSAGES = 1 / 4, 128 << 20
_FRACTION_KEPT_FOR_FRONT_ENDS = 1 / 4  # together
_NOTHING = Usage()
_BUSIEST_CALLERS_LEAD = 16  # a caller with this many more requests than another gives way to it


class Limits(NamedTuple):
    """The most that may be in the server at once."""

    requests: int
    """For each model."""
    bytes: int
    """For each model."""
    bytes_of_all_models: int | None = None

    def bytes_each(self, models: int) -> int:
        if self.bytes_of_all_models is None:
            return self.bytes
        return min(self.bytes, self.bytes_of_all_models // models)


class Permit(Interruptible):
    """One admitted request's room. It is held for a `with` block, which a refusal may interrupt."""

    __slots__ = ("_admission", "bytes", "caller", "sent_bytes")

    def __init__(
        self, admission: "Admission", caller: Hashable, memory_bytes: int, sent_bytes: int
    ) -> None:
        self._admission, self.caller = admission, caller
        self.bytes, self.sent_bytes = memory_bytes, sent_bytes

    @property
    def large_sent_bytes(self) -> int:
        return self.sent_bytes if self.sent_bytes > LARGE_BYTES else 0

    def resize(self, memory_bytes: int) -> None:
        """Corrects the bytes that the request holds, or raises a `Refusal`."""
        self._admission.resize(self, memory_bytes)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._admission.release(self)
        super().__exit__(kind, error, traceback)


class Admission:
    """Counts requests and their bytes from arrival to reply. Used from one thread."""

    def __init__(
        self, max_requests: int, max_bytes: int, shared_usage: SharedUsage | None = None
    ) -> None:
        """With `shared_usage`, the limits are for all of the server's front ends together."""
        self.max_requests, self.max_bytes = max_requests, max_bytes
        self._shared_usage = shared_usage
        self.requests = self.bytes = self._large_sent_bytes = 0
        self._by_caller: dict[Hashable, dict[Permit, None]] = {}  # oldest first
        self._waiting_streams = deque[asyncio.Future[None]]()

    @property
    def _max_large_sent_bytes(self) -> float:
        return max(_FRACTION_FOR_LARGE_MESSAGES * self.max_bytes, _MIN_BYTES_FOR_LARGE_MESSAGES)

    def has_room(self, memory_bytes: int, sent_bytes: int, fraction: float = 1) -> bool:
        """Whether one more request would leave the queue within this fraction of its limits.

        `memory_bytes` is the most that the request can hold, of which `sent_bytes` came from its
        caller. A large one must leave room for small ones, unless it is alone.
        """
        max_bytes, taken = fraction * self.max_bytes, self._taken(fraction)
        if sent_bytes > LARGE_BYTES and taken.requests:
            max_bytes *= 1 - _FRACTION_KEPT_FOR_SMALL
            if taken.large_sent_bytes + sent_bytes > fraction * self._max_large_sent_bytes:
                return False
        return (
            taken.requests + 1 <= fraction * self.max_requests
            and taken.bytes + memory_bytes <= max_bytes
        )

    @property
    def elsewhere(self) -> Usage:
        """What the other front ends hold."""
        return self._shared_usage.others() if self._shared_usage else _NOTHING

    def _taken(self, fraction: float) -> Usage:
        """What a new request cannot have.

        A front end can evict only its own callers, so some room is kept for each other one.
        """
        others = self.elsewhere
        if self._shared_usage and (self.requests or others.requests):
            kept = fraction * _FRACTION_KEPT_FOR_FRONT_ENDS / self._shared_usage.front_ends
            others = self._shared_usage.others(
                int(kept * self.max_requests), int(kept * self.max_bytes)
            )
        return Usage(
            self.requests + others.requests,
            self.bytes + others.bytes,
            self._large_sent_bytes + others.large_sent_bytes,
        )

    def _publish(self) -> None:
        if self._shared_usage:
            callers = len(self._by_caller)
            self._shared_usage.publish(
                Usage(self.requests, self.bytes, self._large_sent_bytes, callers)
            )

    def admit(self, caller: Hashable, memory_bytes: int, sent_bytes: int) -> Permit:
        """Gives a request its place, or raises a `Refusal` at once."""
        may_evict = sent_bytes <= LARGE_BYTES and memory_bytes <= self.max_bytes
        while not self.has_room(memory_bytes, sent_bytes):
            if not (may_evict and self._evict_from_busiest_caller(caller)):
                raise self._refusal(memory_bytes)
        place = Permit(self, caller, memory_bytes, sent_bytes)
        self._by_caller.setdefault(caller, {})[place] = None
        self.requests += 1
        self.bytes += memory_bytes
        self._large_sent_bytes += place.large_sent_bytes
        self._publish()
        others = self.elsewhere  # another front end may have taken the same room just now
        if (
            self.requests + others.requests > self.max_requests
            or self.bytes + others.bytes > self.max_bytes
        ):
            self.release(place)
            raise self._refusal(memory_bytes)
        return place

    def requests_ahead_of(self, caller: Hashable) -> int:
        """How many requests would go before this caller's next, since callers take turns."""
        rounds = len(self._by_caller.get(caller, ())) + 1
        others = self.elsewhere
        ahead = min(others.requests, others.callers * rounds)
        if rounds == 1:
            return ahead + len(self._by_caller)
        return ahead + sum(min(len(places), rounds) for places in self._by_caller.values())

    async def wait_for_turn(self) -> None:
        """Holds a stream back from reading its next frame, until a request has left the queue.

        Otherwise streams that do not fit would spend the server's time on frames that it refuses.
        """
        if self.requests:
            self._waiting_streams.append(turn := asyncio.Future[None]())
            try:
                await turn
            finally:
                if turn in self._waiting_streams:
                    self._waiting_streams.remove(turn)

    def resize(self, place: Permit, memory_bytes: int) -> None:
        growth = memory_bytes - place.bytes
        if growth > 0 and self.bytes + self.elsewhere.bytes + growth > self.max_bytes:
            raise self._refusal(memory_bytes)
        self.bytes += growth
        place.bytes = memory_bytes
        self._publish()

    def release(self, place: Permit) -> None:
        places = self._by_caller.get(place.caller, {})
        if place in places:  # unless it was evicted
            del places[place]
            self.requests -= 1
            self.bytes -= place.bytes
            self._large_sent_bytes -= place.large_sent_bytes
            if not places:
                del self._by_caller[place.caller]
            self._publish()
            if self._waiting_streams:
                self._wake_streams(place)

    def _wake_streams(self, freed: Permit) -> None:
        """One stream takes the place of the request that left, and more if there is room."""
        count = 2 if self.has_room(freed.bytes, freed.sent_bytes, fraction=0.5) else 1
        if not self.requests:  # no later release would wake them
            count = len(self._waiting_streams)
        while count and self._waiting_streams:
            if not (turn := self._waiting_streams.popleft()).done():
                turn.set_result(None)
                count -= 1

    def _evict_from_busiest_caller(self, newcomer: Hashable) -> bool:
        """Refuses the newest request of the caller who has most, if that is far more."""
        longest = max(self._by_caller.values(), key=len, default={})
        front_ends = self._shared_usage.front_ends if self._shared_usage else 1
        lead = max(2, _BUSIEST_CALLERS_LEAD // front_ends)
        if len(longest) < len(self._by_caller.get(newcomer, ())) + lead:
            return False
        newest = next(reversed(longest))
        newest.interrupt(self._refusal(newest.bytes))
        self.release(newest)
        return True

    def _refusal(self, memory_bytes: int) -> Refusal:
        if memory_bytes > self.max_bytes:
            return TooLargeError(
                f"the image and its pixels take {memory_bytes:,} bytes, and the whole queue has "
                f"{self.max_bytes:,}"
            )
        others = self.elsewhere
        return QueueFullError(
            f"the queue is full, with {self.requests + others.requests} requests of "
            f"{self.bytes + others.bytes:,} bytes; try again later, or send fewer at once"
        )
