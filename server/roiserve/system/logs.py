"""The log's two forms, and the id of the request that a line is about."""

import json
import logging
import re
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from queue import Full, Queue

request_id = ContextVar("request_id", default="")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STDERR = 2
_MAX_WAITING_LINES = 10_000
_FLUSH_SECONDS = 2.0


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        words = [record.message]
        for name, value in _fields(record).items():
            pairs = value.items() if isinstance(value, dict) else [(name, value)]
            words += [f"{key}={one}" for key, one in pairs]
        return printable(" ".join(words))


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


def _fields(record: logging.LogRecord) -> dict[str, object]:
    about = {"request_id": request_id.get()} if request_id.get() else {}
    return {**about, **getattr(record, "fields", {})}


class UnblockingHandler(logging.Handler):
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
