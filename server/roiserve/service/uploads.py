"""Bounds the bytes that callers have sent, and that no queue has admitted yet.

A message's size is known only once it has all come, so room cannot be reserved for it. Instead the
bytes are counted as they come, and uploads are shed when the total is too high. Replies that a
caller has not read are counted and shed in the same way.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from roiserve.core.errors import UploadError
from roiserve.service.admission import LARGE_BYTES
from roiserve.service.shared_counters import SharedUsage, Usage
from roiserve.system.interruption import Interruptible

MIN_BYTES = 128 << 20
"""Uploads may always hold this much, which is twice the largest message."""
PROGRESS_BYTES = 1024
"""Fewer than this do not count as progress, so neither pings nor a trickle hide a stall."""
NEGLIGIBLE_BYTES = 1 << 15
"""An upload of up to this size is not shed for its memory."""
_TICK_SECONDS = 0.05
# Ticks are counted in place of seconds, so that a pause of the server is no fault of a caller's.
_STALLED_TICKS = 20
_ABANDONED_TICKS = 1200


class Upload(Interruptible):
    """A `with` block in which a call receives. Its protocol keeps the fields up to date."""

    __slots__ = ("_uploads", "bytes", "is_awaited", "is_stream", "quiet_ticks")

    def __init__(self, uploads: "UploadBudget", is_stream: bool) -> None:
        self._uploads, self.is_stream = uploads, is_stream
        self.bytes = 0
        self.quiet_ticks = 0
        """Set it to zero whenever there is progress."""
        self.is_awaited = True
        """False while the server is holding a stream back, which is then not the one to stall."""

    @property
    def is_stalled(self) -> bool:
        return self.quiet_ticks >= _STALLED_TICKS

    def __exit__(self, *exception: object) -> None:
        self._uploads.release(self)
        super().__exit__(*exception)


class UploadBudget:
    """All the uploads of a server, on every protocol. Used from one event loop."""

    def __init__(self, max_bytes: Callable[[], int], share: SharedUsage | None = None) -> None:
        """With `share`, the limit is for all of the server's front ends together."""
        self.on_tick: list[Callable[[], None]] = []
        """Each is called before the bytes are judged, so that a protocol can measure them."""
        self._max_bytes_in_all, self._share = max_bytes, share
        self._open: dict[Upload, None] = {}  # oldest first
        self._waiting_bytes = 0
        self._is_ticking = False

    @property
    def bytes(self) -> int:
        # The copy is atomic, and the metrics are read on another thread.
        return self._waiting_bytes + sum(upload.bytes for upload in self._open.copy())

    @property
    def is_flooded(self) -> bool:
        return self.bytes > MIN_BYTES

    def open(self, *, is_stream: bool = False) -> Upload:
        """Starts an upload, whose block raises `UploadError` if it is shed."""
        self.add(upload := Upload(self, is_stream))
        return upload

    def add(self, upload: Upload) -> None:
        """Counts an upload's bytes until it is released."""
        self._open[upload] = None
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def release(self, upload: Upload) -> None:
        self._open.pop(upload, None)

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

    def _tick(self) -> None:
        self._is_ticking = bool(self._open or self._waiting_bytes)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        for callback in self.on_tick:
            callback()
        for upload in list(self._open):
            upload.quiet_ticks = upload.quiet_ticks + 1 if upload.is_awaited else 0
            if upload.quiet_ticks > _ABANDONED_TICKS and not upload.is_stream:
                self._shed(upload, "the message has stopped coming for a minute")
        self._shed_excess()
        if self._share:
            self._share.publish(Usage(bytes=self.bytes))

    def _max_bytes(self) -> int:
        """What the other front ends leave. If they leave too little, it is for them to shed."""
        limit = self._max_bytes_in_all()
        if not self._share:
            return limit
        return max(limit - self._share.others().bytes, limit // self._share.front_ends)

    def _shed_excess(self) -> None:
        """Sheds the stalled uploads first, and then the largest. Of large ones, the newest go."""
        excess = self.bytes - self._max_bytes()
        if excess <= 0:
            return
        newest_first = [one for one in reversed(self._open) if one.bytes > NEGLIGIBLE_BYTES]
        in_order = sorted(
            newest_first, key=lambda x: (not x.is_stalled, -min(x.bytes, LARGE_BYTES))
        )
        for upload in in_order:
            if excess <= 0:
                return
            excess -= upload.bytes
            if upload.is_stalled:
                self._shed(upload, "the message has stalled, and the server needs its memory")
            else:
                self._shed(upload, "too many bytes are on their way in; send fewer at once")

    def _shed(self, upload: Upload, cause: str) -> None:
        upload.interrupt(UploadError(cause))
        self.release(upload)
