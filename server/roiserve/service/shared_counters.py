"""Numbers in shared memory, by which several front ends keep within one set of limits.

Each number has one writer, so there is no lock for a dying process to take with it.
"""

import fcntl
import mmap
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from roiserve.system.shared_memory import create_shared_file

MAX_SLOTS = 4096
_UPLOADS = 0  # the slot that no model has


class Usage(NamedTuple):
    """What a front end holds of one model's queue."""

    requests: int = 0
    bytes: int = 0
    large_payload_bytes: int = 0
    callers: int = 0


_FIELDS = len(Usage._fields)
_NUMBER_BYTES = 8
_UNUSED = Usage()


class SharedUsage:
    """Every front end's `Usage` of one thing. This front end writes only its own."""

    def __init__(self, rows: memoryview, own: int) -> None:
        self._others = [rows[start : start + _FIELDS] for start in range(0, len(rows), _FIELDS)]
        self.front_ends = len(self._others)
        self._own_row, self._own = self._others.pop(own), _UNUSED

    @classmethod
    def single_process(cls) -> "SharedUsage":
        return cls(memoryview(array("q", _UNUSED)), own=0)

    def publish(self, usage: Usage) -> None:
        row = self._own_row
        row[0], row[1], row[2], row[3] = self._own = usage

    def others(self) -> Usage:
        return self._add_others(_UNUSED, 0, 0)

    def total(self, min_requests: int = 0, min_bytes: int = 0) -> Usage:
        """The sum over all front ends, with each other one counted as at least these amounts."""
        return self._add_others(self._own, min_requests, min_bytes)

    def _add_others(self, usage: Usage, min_requests: int, min_bytes: int) -> Usage:
        if not self._others:
            return usage
        requests, size, large, callers = usage
        for row in self._others:
            requests += max(row[0], min_requests)
            size += max(row[1], min_bytes)
            large += row[2]
            callers += row[3]
        return Usage(requests, size, large, callers)


class SharedCounters:
    """A slot for each model, with a row for each front end, and then the scheduler's estimate."""

    def __init__(self, descriptor: int, front_ends: int, own: int = 0) -> None:
        """Maps the file that `create` made. `own` is this front end's index."""
        self.descriptor, self.front_ends, self.own = descriptor, front_ends, own
        self.slots: dict[str, int] = {}
        """Each model's slot, by name. The scheduler's process gives them out."""
        self._slot_length = front_ends * _FIELDS + 1
        self._numbers = memoryview(mmap.mmap(descriptor, 0)).cast("q")

    @classmethod
    def create(cls, front_ends: int) -> "SharedCounters":
        size = MAX_SLOTS * (front_ends * _FIELDS + 1) * _NUMBER_BYTES
        return cls(create_shared_file("roiserve-counters", size), front_ends)

    def give_slot(self, model: str) -> None:
        """Past `MAX_SLOTS` names, models share slots, and their limits are no longer exact."""
        self.slots.setdefault(model, 1 + len(self.slots) % (MAX_SLOTS - 1))

    def model_usage(self, model: str) -> SharedUsage:
        return SharedUsage(self._rows(self.slots[model]), self.own)

    def upload_usage(self) -> SharedUsage:
        return SharedUsage(self._rows(_UPLOADS), self.own)

    def total_requests(self) -> int:
        return sum(sum(self._rows(slot)[::_FIELDS]) for slot in set(self.slots.values()))

    def clear(self, front_end: int) -> None:
        """Frees all that a front end held, once it has died."""
        for slot in {_UPLOADS, *self.slots.values()}:
            SharedUsage(self._rows(slot), front_end).publish(Usage())

    def seconds_per_image(self, model: str) -> float:
        """How long each request ahead adds to the wait, or zero if that is unknown."""
        return self._numbers[(self.slots[model] + 1) * self._slot_length - 1] / 1e9

    def set_seconds_per_image(self, model: str, seconds: float) -> None:
        self._numbers[(self.slots[model] + 1) * self._slot_length - 1] = int(seconds * 1e9)

    @contextmanager
    def exclusive_lock(self) -> Iterator[None]:
        """Blocks until no other front end is in such a block. The kernel frees a dead one's."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _rows(self, slot: int) -> memoryview:
        start = slot * self._slot_length
        return self._numbers[start : start + self._slot_length - 1]
