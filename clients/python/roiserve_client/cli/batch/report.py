"""Shows a job's failures, its rate and the time left, and then a summary."""

from __future__ import annotations

import sys
import time
from collections import deque
from datetime import timedelta

from roiserve_client.cli.batch.inputs import Inputs
from roiserve_client.cli.batch.output import Output
from roiserve_client.cli.batch.rows import FileRows, Postponed
from roiserve_client.cli.name_lists import Backlog
from roiserve_common.terminal import printable

_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_LOG = 0.5, 30
_RATE_SECONDS = 60
_CLEAR_LINE = "\r\x1b[K"


class Report:
    """On a terminal it rewrites one line. A log gets a new line now and then."""

    def __init__(self, inputs: Inputs, backlog: Backlog, output: Output) -> None:
        self._inputs, self._backlog, self._output = inputs, backlog, output
        self.is_finished = False
        self._files = self._failed = self._postponed = 0
        self._is_terminal = sys.stderr.isatty()
        self._interval = _SECONDS_ON_A_TERMINAL if self._is_terminal else _SECONDS_IN_A_LOG
        self._began = time.monotonic()
        self._due_at = self._began + self._interval
        self._counts = deque([(self._began, 0)], int(_RATE_SECONDS / self._interval))

    @property
    def has_failures(self) -> bool:
        return bool(self._failed or self._postponed or self._inputs.unlisted)

    def update(self, outcome: FileRows | Postponed | None) -> None:
        if isinstance(outcome, Postponed):
            self._postponed += 1
            self._print(f"error: {outcome.name} is left for the next run: {outcome.cause}")
        elif outcome and outcome.error:
            self._failed += 1
            self._print(f"error: {outcome.error}")
        self._files += outcome is not None
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + self._interval
            # The cursor goes back to the start, so that a warning replaces the line.
            self._print(self._progress(now), end="\r" if self._is_terminal else "\n")
            self._counts.append((now, self._files))

    def close(self) -> None:
        written, seconds = self._output.files_written, time.monotonic() - self._began
        if not (self.is_finished or written):
            return
        counts = {
            "Files that failed": self._failed,
            "Files that were done before": self._inputs.skipped,
            "Files that are left for the next run": self._postponed,
            "Inputs that could not be listed": self._inputs.unlisted,
        }
        self._print(
            f"Wrote the rows of {written:,} {'file' if written == 1 else 'files'} to "
            f"{self._output.location} in {_clock(seconds)}, at {written / seconds:,.1f} a second."
        )
        for what, count in counts.items():
            if count:
                self._print(f"{what}: {count:,}")
        if not self.is_finished:
            self._print("The job is not finished. The same command resumes it.")

    def _progress(self, now: float) -> str:
        since, files_then = self._counts[0]
        rate, total = (self._files - files_then) / (now - since), self._backlog.count
        at_least = "" if self._backlog.is_counted else "at least "
        line = f"{self._files:,} of {at_least}{total:,} files, {rate:,.1f} a second"
        return f"{line}, {at_least}{_clock((total - self._files) / rate)} left" if rate else line

    def _print(self, line: str, end: str = "\n") -> None:
        start = _CLEAR_LINE if self._is_terminal else ""
        print(start + printable(line), end=end, file=sys.stderr, flush=True)


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
