"""The bound on everything that waits."""

from collections.abc import Iterator
from contextlib import contextmanager

from roiserve.errors import CapacityError

MAX_IMAGE_BYTES = 64 << 20


class Admission:
    """Counts requests, and their encoded bytes, from arrival to reply. Used from one thread."""

    def __init__(self, max_requests: int = 256, max_bytes: int = 1 << 30) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self.requests = 0
        self._bytes = 0

    @contextmanager
    def admit(self, size: int) -> Iterator[None]:
        """Holds a place, or raises `CapacityError` at once."""
        if size > MAX_IMAGE_BYTES:
            raise CapacityError(f"the image has {size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}")
        if self.requests >= self._max_requests or self._bytes + size > self._max_bytes:
            raise CapacityError(
                f"the queue is full, with {self.requests} requests of {self._bytes:,} bytes; "
                f"try again later, or send fewer at once"
            )
        self.requests += 1
        self._bytes += size
        try:
            yield
        finally:
            self.requests -= 1
            self._bytes -= size
