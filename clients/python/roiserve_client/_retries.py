"""Retries a call that found no server, with exponential backoff."""

from __future__ import annotations

import math
import random
import time
from typing import Any

import grpc

from roiserve_common.errors import Error
from roiserve_common.protocol import REQUEST_ID_HEADER

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_CONNECTED_SECONDS = 1.0  # a try that lasts this long had found a server


class Retries:
    """The tries at one call, which share its deadline."""

    def __init__(self, target: str, timeout: float, retry_for: float) -> None:
        self._target, self.retry_for = target, retry_for
        self._began = time.monotonic()
        self._deadline = self._began + timeout
        self.made_progress()

    def made_progress(self) -> None:
        self._pause, self._give_up_at = _FIRST_PAUSE, math.inf

    @property
    def timeout(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline - time.monotonic()

    def pause_after(self, error: grpc.RpcError) -> float:
        """Seconds until the next try. Raises `Error` if there is to be none."""
        code, cause = error.code(), error.details() or error.code().name
        # A stopping gRPC server cancels the calls that it has not yet looked at.
        is_unserved = code is grpc.StatusCode.CANCELLED and cause == "CANCELLED"
        if code is not grpc.StatusCode.UNAVAILABLE and not is_unserved:
            pairs: Any = error.trailing_metadata() or ()
            trailers = {key: value for key, value in pairs}  # noqa: C416 - grpc.aio's is no mapping
            raise Error(code, cause, str(trailers.get(REQUEST_ID_HEADER, ""))) from None
        if (now := time.monotonic()) >= self._deadline:
            raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
        if now - self._began > _CONNECTED_SECONDS:
            self.made_progress()
        pause = self._pause * random.uniform(0.5, 1)
        self._pause, self._began = min(2 * self._pause, _LONGEST_PAUSE), now + pause
        self._give_up_at = min(self._give_up_at, self._deadline, now + self.retry_for)
        if now + pause < self._give_up_at:
            return pause
        raise Error(
            grpc.StatusCode.UNAVAILABLE,
            f"no server is ready at {self._target}. Start one with `roiserve serve` and wait for "
            f"it, or check the address and the TLS settings. (The cause: {cause})",
        ) from None
