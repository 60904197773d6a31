"""Load shedding for the bytes that callers have sent, and that no queue has admitted yet.

A message's size is known only once it has all come, so its memory cannot be reserved. Instead each
protocol counts the bytes as they come, and two rules are applied at every tick. An upload that has
stalled for a minute is shed, unless it is a stream. Over the limit, uploads are shed until the rest
fit. Replies that a caller has not read count as uploads too.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from roiserve.core.errors import UploadError
from roiserve.service.admission import LARGE_BYTES
from roiserve.service.shared_counters import SharedUsage, Usage
from roiserve.system.interruption import Interruptible

MIN_BYTES = 128 << 20
"""Uploads may always hold this much, which is twice the largest message."""
NEGLIGIBLE_BYTES = 1 << 15
"""An upload of up to this size is not shed for its memory."""
_PROGRESS_BYTES = 1024  # so that neither pings nor a trickle hide a stall
_TICK_SECONDS = 0.05
# Ticks are counted in place of seconds, so that a pause of the server is no fault of a caller's.
_STALLED_TICKS = 20
_ABANDONED_TICKS = 1200


class Upload(Interruptible):
    """A `with` block in which a call receives. It raises `UploadError` if the upload is shed."""

    def __init__(self, budget: "UploadBudget", *, is_stream: bool = False) -> None:
        self._budget, self.is_stream = budget, is_stream
        self.bytes = 0
        """What it holds now. Its protocol keeps this up to date."""
        self.is_waiting_for_client = False
        """Whether the server is waiting for the caller. Only then can the upload stall."""
        self.idle_ticks = self._received_at_last_progress = 0

    @property
    def is_stalled(self) -> bool:
        return self.idle_ticks >= _STALLED_TICKS

    def report_received(self, total_bytes: int) -> None:
        """Takes a running count of the bytes that have come, which shows whether it progresses."""
        if total_bytes >= self._received_at_last_progress + _PROGRESS_BYTES:
            self._received_at_last_progress, self.idle_ticks = total_bytes, 0

    def __enter__(self) -> Self:
        self._budget.add(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._budget.discard(self)
        super().__exit__(*error)


class UploadBudget:
    """All the uploads of a server, on every protocol. Used from one event loop."""

    def __init__(self, max_bytes: Callable[[], int], share: SharedUsage | None = None) -> None:
        """With `share`, the limit is for all of the server's front ends together."""
        self.on_tick: list[Callable[[], None]] = []
        """Each is called before the bytes are judged, so that a protocol can measure them."""
        self._server_max_bytes, self._share = max_bytes, share
        self._uploads: dict[Upload, None] = {}  # oldest first
        self._waiting_bytes = 0
        self._is_ticking = False

    @property
    def bytes(self) -> int:
        # The copy is atomic, and the metrics are read on another thread.
        return self._waiting_bytes + sum(upload.bytes for upload in self._uploads.copy())

    @property
    def is_flooded(self) -> bool:
        return self.bytes > MIN_BYTES

    def add(self, upload: Upload) -> None:
        """Counts an upload's bytes until it is discarded."""
        self._uploads[upload] = None
        if not self._is_ticking:
            self._schedule_tick()

    def discard(self, upload: Upload) -> None:
        self._uploads.pop(upload, None)

    def has_room_to_wait(self, size: int) -> bool:
        """Whether `waiting` may hold this much more. It cannot be shed, so it gets half at most."""
        return not size or self._waiting_bytes + size <= self._max_bytes() // 2

    @contextmanager
    def waiting(self, size: int) -> Iterator[None]:
        """Counts images that have come, and wait for earlier ones of their batch or stream."""
        self._waiting_bytes += size
        try:
            yield
        finally:
            self._waiting_bytes -= size

    def _schedule_tick(self) -> None:
        self._is_ticking = bool(self._uploads or self._waiting_bytes)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._schedule_tick()
        for callback in self.on_tick:
            callback()
        for upload in list(self._uploads):
            upload.idle_ticks = upload.idle_ticks + 1 if upload.is_waiting_for_client else 0
            if upload.idle_ticks > _ABANDONED_TICKS and not upload.is_stream:
                self._shed(upload, "the message has stopped coming for a minute")
        self._shed_excess()
        if self._share:
            self._share.publish(Usage(bytes=self.bytes))

    def _max_bytes(self) -> int:
        """What the other front ends leave. If they leave too little, it is for them to shed."""
        limit = self._server_max_bytes()
        if not self._share:
            return limit
        return max(limit - self._share.others().bytes, limit // self._share.front_ends)

    def _shed_excess(self) -> None:
        """Sheds the stalled uploads first, and then the largest. Of large ones, the newest go."""
        if (excess := self.bytes - self._max_bytes()) <= 0:
            return
        sheddable = [
            upload for upload in reversed(self._uploads) if upload.bytes > NEGLIGIBLE_BYTES
        ]
        sheddable.sort(key=lambda upload: (not upload.is_stalled, -min(upload.bytes, LARGE_BYTES)))
        for upload in sheddable:
            if excess <= 0:
                return
            excess -= upload.bytes
            if upload.is_stalled:
                self._shed(upload, "the message has stalled, and the server needs its memory")
            else:
                self._shed(upload, "too many bytes are on their way in; send fewer at once")

    def _shed(self, upload: Upload, cause: str) -> None:
        upload.interrupt(UploadError(cause))
        self.discard(upload)
