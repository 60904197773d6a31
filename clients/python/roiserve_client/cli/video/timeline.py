"""Gives each frame its time, where timestamps may be missing, out of order, or start again."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from typing_extensions import NamedTuple

_Frame = TypeVar("_Frame")


class Stamped(NamedTuple, Generic[_Frame]):
    frame: _Frame
    timestamp: float | None
    duration: float


def sort_timestamps(frames: Iterable[Stamped[_Frame]], window: int) -> Iterator[Stamped[_Frame]]:
    """Deals out the timestamps in rising order, among `window` frames.

    An AVI, or a bare stream that was copied into an MP4, stamps frames in the order that they are
    stored. With B-frames, that is not the order in which they are shown.
    """
    held, timestamps = deque[Stamped[_Frame]](), list[float]()

    def release(keep: int) -> Iterator[Stamped[_Frame]]:
        while len(held) > keep:
            yield held.popleft()._replace(timestamp=heapq.heappop(timestamps))

    for stamped in frames:
        if stamped.timestamp is None:
            yield from release(keep=0)
            yield stamped
            continue
        if timestamps and max(timestamps) - stamped.timestamp > window * stamped.duration:
            yield from release(keep=0)  # too far back for a B-frame: the clock has started again
        held.append(stamped)
        heapq.heappush(timestamps, stamped.timestamp)
        yield from release(keep=window)
    yield from release(keep=0)


def assign_seconds(
    frames: Iterable[Stamped[_Frame]], origin: float | None
) -> Iterator[tuple[_Frame, float]]:
    """Each frame with its seconds from `origin`, or else from the first frame. They never go back.

    A frame with no timestamp follows the one before it. So does the start of a joined recording.
    """
    last = following = 0.0
    for frame, timestamp, duration in frames:
        if timestamp is None:
            last = following
        elif origin is None or timestamp - origin < last:
            origin, last = timestamp - following, following
        else:
            last = timestamp - origin
        following = last + duration
        yield frame, last
