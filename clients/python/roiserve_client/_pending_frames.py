"""A stream's unanswered frames, which outlive any one call."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Optional

from roiserve_client.results import Result, read_outcome
from roiserve_common.errors import Error, invalid
from roiserve_common.proto import messages

READ_AHEAD = 16
Send = Callable[[Optional[messages.StreamDetectRequest]], None]


def require_read_ahead(frames: int) -> None:
    if not (isinstance(frames, int) and frames >= 1):
        raise invalid(f"read_ahead must be a whole number from 1, not {frames!r}")


class PendingFrames:
    """One thread or task adds frames, while another takes their answers."""

    def __init__(self) -> None:
        self._unanswered: deque[tuple[messages.StreamDetectRequest, Error | None]] = deque()
        self._send: Send = lambda _: None
        self._ended = False
        self._lock = threading.Lock()
        self.source_error: BaseException | None = None
        """What the source of the frames raised, if anything."""

    def add(self, request: messages.DetectRequest | Error) -> None:
        """An unreadable frame is sent empty, so that its error is reported in its turn."""
        with self._lock:
            if isinstance(request, Error):
                self._unanswered.append((messages.StreamDetectRequest(), request))
            else:
                self._unanswered.append((messages.StreamDetectRequest(request=request), None))
            self._send(self._unanswered[-1][0])

    def end(self) -> None:
        with self._lock:
            self._ended = True
            self._send(None)

    def send_to(self, send: Send) -> None:
        """Gives a new call all that is unanswered, and what follows. None marks the end."""
        with self._lock:
            self._send(None)
            self._send = send
            for message, _ in self._unanswered:
                send(message)
            if self._ended:
                send(None)

    def answer(self, response: messages.StreamDetectResponse, page: int | None) -> Result | Error:
        with self._lock:
            _, own_error = self._unanswered.popleft()
        return own_error or read_outcome(response.result, page)
