"""The log's two forms, and the id of the request that a line is about."""

import json
import logging
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from queue import Full, Queue
from typing import Any

from roiserve_common.terminal import printable

request_id = ContextVar("request_id", default="")
_STDERR = 2
_MAX_WAITING_LINES = 10_000
_FLUSH_SECONDS = 2.0


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        words = [record.message]
        for name, value in _fields(record).items():
            pairs = value.items() if isinstance(value, dict) else [(name, value)]
            words += [f"{key}={item}" for key, item in pairs]
        return printable(" ".join(words))

    def formatException(self, info: Any) -> str:
        """Indented, so that text in an exception cannot pass for a line of the log."""
        lines = super().formatException(info).split("\n")
        return "\n".join(f"  {printable(line)}" for line in lines)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def json_line(message: str) -> str:
    """A message as the JSON log would have it."""
    return _Json().format(logging.LogRecord(__name__, logging.INFO, "", 0, message, None, None))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    about = {"request_id": request_id.get()} if request_id.get() else {}
    return {**about, **getattr(record, "fields", {})}


class NonBlockingHandler(logging.Handler):
    """Writes to standard error from its own thread. If the reader stalls, lines are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = Queue[str](_MAX_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._dropped:
                self._lines.put_nowait(self._report_of_dropped_lines())
                self._dropped = 0
            self._lines.put_nowait(self.format(record))
        except Full:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        """Waits a short while for the lines to be written."""
        give_up_at = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < give_up_at:
            time.sleep(0.005)

    def _report_of_dropped_lines(self) -> str:
        text = f"warning: {self._dropped:,} lines were dropped, since the log was not being read"
        return self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, text, None, None))

    def _write_lines(self) -> None:
        # Not through `sys.stderr`, whose lock this thread would hold for as long as it is blocked.
        with open(_STDERR, "w", buffering=1, errors="backslashreplace", closefd=False) as stream:
            while True:
                line = self._lines.get()
                with suppress(OSError):  # its reader has gone
                    stream.write(f"{line}\n")
                self._lines.task_done()


def set_up_logging(as_json: bool = False, handler: logging.Handler | None = None) -> None:
    """Sends the log to standard error. A line takes further fields as `extra={"fields": {...}}`."""
    handler = handler or logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("roiserve").setLevel(logging.INFO)
