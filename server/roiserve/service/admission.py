"""Admission control: bounds one model's requests in the server, in number and in bytes.

A request is admitted if it fits beside the others and two reserves: one for small messages, and one
for the other front ends. If it does not fit, it evicts a far busier caller's newest request, or is
refused at once, which is load shedding.
"""

import asyncio
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from roiserve.core.errors import QueueFullError, Refusal, TooLargeError
from roiserve.service.shared_counters import SharedUsage, Usage
from roiserve.system.interruption import Interruptible

LARGE_BYTES = 2 << 20
"""A message of more than this gives way to smaller ones when memory is short."""
STREAM_FRACTION = 1 / 2
"""Streams and batches fill a queue only this far."""
_RESERVE_FOR_SMALL = 1 / 8
# A front end can evict only its own callers' requests, so each has an equal part of this.
_RESERVE_FOR_FRONT_ENDS = 1 / 4
# Large messages are copied and decoded whole, which takes memory beyond what is counted here.
_FRACTION_FOR_LARGE, _MIN_BYTES_FOR_LARGE = 1 / 4, 128 << 20
_EVICTION_MARGIN = 16  # a caller with this many more requests than another gives way to it


class Limits(NamedTuple):
    """The most that may be in the server at once."""

    requests: int
    """For each model."""
    bytes: int
    """For each model."""
    bytes_of_all_models: int | None = None

    def bytes_per_model(self, models: int) -> int:
        if self.bytes_of_all_models is None:
            return self.bytes
        return min(self.bytes, self.bytes_of_all_models // models)


class Permit(Interruptible):
    """An admitted request's part of the limits, for a `with` block that eviction may interrupt."""

    __slots__ = ("_admission", "bytes", "caller", "large_payload_bytes")

    def __init__(
        self, admission: "Admission", caller: Hashable, memory_bytes: int, payload_bytes: int
    ) -> None:
        self._admission, self.caller, self.bytes = admission, caller, memory_bytes
        self.large_payload_bytes = payload_bytes if payload_bytes > LARGE_BYTES else 0

    def resize(self, memory_bytes: int) -> None:
        """Corrects the bytes that the request holds, or raises a `Refusal`."""
        self._admission.resize(self, memory_bytes)

    def __exit__(self, *exception: object) -> None:
        self._admission.release(self)
        super().__exit__(*exception)


class Admission:
    """Counts requests and their bytes from arrival to reply. Used from one thread."""

    def __init__(
        self, max_requests: int, max_bytes: int, shared_usage: SharedUsage | None = None
    ) -> None:
        """With `shared_usage`, the limits are for all of the server's front ends together."""
        self.max_requests, self.max_bytes = max_requests, max_bytes
        self.requests = self.bytes = self._large_sent_bytes = 0
        self._shared = shared_usage or SharedUsage.single_process()
        self._by_caller: dict[Hashable, dict[Permit, None]] = {}  # oldest first
        self._waiting_streams = deque[asyncio.Future[None]]()

    def has_capacity(self, memory_bytes: int, payload_bytes: int, fraction: float = 1) -> bool:
        """Whether one more request would leave the queue within this fraction of its limits.

        `memory_bytes` is the most that the request can hold, of which `payload_bytes` came from its
        caller.
        """
        max_requests, max_bytes = fraction * self.max_requests, fraction * self.max_bytes
        used = self._shared.total()
        if used.requests:  # a request that is alone may use the reserves
            if self._shared.front_ends > 1:
                reserve = _RESERVE_FOR_FRONT_ENDS / self._shared.front_ends
                used = self._shared.total(int(reserve * max_requests), int(reserve * max_bytes))
            if payload_bytes > LARGE_BYTES:
                max_large = max(_FRACTION_FOR_LARGE * max_bytes, fraction * _MIN_BYTES_FOR_LARGE)
                if used.large_payload_bytes + payload_bytes > max_large:
                    return False
                max_bytes *= 1 - _RESERVE_FOR_SMALL
        return used.requests + 1 <= max_requests and used.bytes + memory_bytes <= max_bytes

    @property
    def total(self) -> Usage:
        """What all the front ends hold."""
        return self._shared.total()

    def admit(self, caller: Hashable, memory_bytes: int, payload_bytes: int) -> Permit:
        """Gives a request its permit, or raises a `Refusal` at once."""
        may_evict = payload_bytes <= LARGE_BYTES and memory_bytes <= self.max_bytes
        while not self.has_capacity(memory_bytes, payload_bytes):
            if not (may_evict and self._evict_from_busiest_caller(caller)):
                raise self._refusal(memory_bytes)
        permit = Permit(self, caller, memory_bytes, payload_bytes)
        self._by_caller.setdefault(caller, {})[permit] = None
        self._count(1, permit.bytes, permit.large_payload_bytes)
        total = self.total  # another front end may have taken the same capacity just now
        if total.requests > self.max_requests or total.bytes > self.max_bytes:
            self.release(permit)
            raise self._refusal(memory_bytes)
        return permit

    def resize(self, permit: Permit, memory_bytes: int) -> None:
        growth = memory_bytes - permit.bytes
        if growth > 0 and self.total.bytes + growth > self.max_bytes:
            raise self._refusal(memory_bytes)
        if self._is_held(permit):
            permit.bytes = memory_bytes
            self._count(0, growth, 0)

    def release(self, permit: Permit) -> None:
        if not self._is_held(permit):
            return
        del self._by_caller[permit.caller][permit]
        if not self._by_caller[permit.caller]:
            del self._by_caller[permit.caller]
        self._count(-1, -permit.bytes, -permit.large_payload_bytes)
        if self._waiting_streams:
            self._wake_streams(permit)

    def requests_ahead_of(self, caller: Hashable) -> int:
        """How many requests would go before this caller's next, since callers take turns."""
        rounds = len(self._by_caller.get(caller, ())) + 1
        others = self._shared.others()
        ahead = min(others.requests, others.callers * rounds)
        if rounds == 1:  # the usual case, which needs no pass over the callers
            return ahead + len(self._by_caller)
        return ahead + sum(min(len(permits), rounds) for permits in self._by_caller.values())

    async def wait_for_release(self) -> None:
        """Backpressure: holds a stream's next frame back until a request has left the queue.

        Otherwise streams that do not fit would spend the server's time on frames that it refuses.
        """
        if self.requests:
            self._waiting_streams.append(released := asyncio.Future[None]())
            try:
                await released
            finally:
                if released in self._waiting_streams:
                    self._waiting_streams.remove(released)

    def _is_held(self, permit: Permit) -> bool:
        """False from its eviction, though its request may run for a few more steps."""
        return permit in self._by_caller.get(permit.caller, ())

    def _count(self, requests: int, memory_bytes: int, large_payload_bytes: int) -> None:
        self.requests += requests
        self.bytes += memory_bytes
        self._large_sent_bytes += large_payload_bytes
        usage = Usage(self.requests, self.bytes, self._large_sent_bytes, len(self._by_caller))
        self._shared.publish(usage)

    def _wake_streams(self, freed: Permit) -> None:
        """One stream replaces the request that left, and another joins if there is capacity."""
        count = (
            2 if self.has_capacity(freed.bytes, freed.large_payload_bytes, STREAM_FRACTION) else 1
        )
        if not self.requests:  # no later release would wake them
            count = len(self._waiting_streams)
        while count and self._waiting_streams:
            if not (released := self._waiting_streams.popleft()).done():
                released.set_result(None)
                count -= 1

    def _evict_from_busiest_caller(self, newcomer: Hashable) -> bool:
        """Refuses the newest request of the caller who has most, if that is far more."""
        busiest = max(self._by_caller.values(), key=len, default={})
        lead = max(2, _EVICTION_MARGIN // self._shared.front_ends)
        if len(busiest) < len(self._by_caller.get(newcomer, ())) + lead:
            return False
        newest = next(reversed(busiest))
        newest.interrupt(self._refusal(newest.bytes))
        self.release(newest)
        return True

    def _refusal(self, memory_bytes: int) -> Refusal:
        if memory_bytes > self.max_bytes:
            return TooLargeError(
                f"the image and its pixels take {memory_bytes:,} bytes, and the whole queue has "
                f"{self.max_bytes:,}"
            )
        total = self.total
        return QueueFullError(
            f"the queue is full, with {total.requests} requests of {total.bytes:,} bytes; "
            f"try again later, or send fewer at once"
        )
