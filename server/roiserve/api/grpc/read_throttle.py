"""Backpressure on gRPC: only a few large, fast messages are read at once.

Once a read has begun, gRPC's threads take the message as fast as it comes. Many such reads could
fill the memory before a busy event loop had counted them. Until its read begins, a call can send
only its window.
"""

import asyncio

from roiserve.service.uploads import Upload

WINDOW_BYTES = 2 << 20
_MAX_READS = 4
_FAST_BYTES_PER_TICK = 4 << 20


class ReadThrottle:
    """A semaphore for the reads that may be large. A slow or stalled read loses its permit."""

    def __init__(self) -> None:
        self._reading: set[Upload] = set()
        self._waiting: dict[Upload, asyncio.Future[None]] = {}  # oldest first

    async def acquire(self, upload: Upload) -> None:
        """Waits until a read may begin. `release` must follow, even if this is cancelled."""
        if len(self._reading) < _MAX_READS:
            self._reading.add(upload)
        else:
            self._waiting[upload] = asyncio.Future()
            await self._waiting[upload]

    def release(self, upload: Upload) -> None:
        self._reading.discard(upload)
        self._waiting.pop(upload, None)
        self._start_reads()

    def tick(self, bytes_received: int) -> None:
        """Call it when the uploads have been measured, with the bytes that came since last time."""
        if bytes_received < _FAST_BYTES_PER_TICK:
            self._reading.clear()
        for upload in list(self._waiting):
            if upload.bytes < WINDOW_BYTES // 2:  # so it is small, or slow
                self._wake(upload)
        self._start_reads()

    def _start_reads(self) -> None:
        while self._waiting and len(self._reading) < _MAX_READS:
            self._reading.add(oldest := next(iter(self._waiting)))
            self._wake(oldest)

    def _wake(self, upload: Upload) -> None:
        if not (waiter := self._waiting.pop(upload)).done():
            waiter.set_result(None)
