"""Runs the steps, each in a process group of its own and within its own time limit."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.gpu_check.results import (
    FAILED,
    NOT_RUN,
    PASSED,
    ROOT,
    TIMED_OUT,
    out_folder,
    record,
)
from benchmarks.gpu_check.summary import write_summary


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    seconds: float
    """Its time limit."""
    needs: Sequence[str] = ()
    """The earlier steps that must have passed."""
    alone: bool = False
    """Whether it takes timings, so that no other step may run beside it."""
    unavailable: str = ""
    """Why it cannot run here, if it cannot."""


class Driver:
    def __init__(self, total_seconds: float) -> None:
        self._ends_at = time.monotonic() + total_seconds
        self._statuses: dict[str, Future[str]] = {}
        self._running: set[int] = set()

    def run(self, steps: Sequence[Step]) -> bool:
        """Returns whether no step failed or timed out. `summary.md` is rewritten after each."""
        out_folder().mkdir(parents=True, exist_ok=True)
        for name in ("results.jsonl", "steps.log"):
            (out_folder() / name).write_text("")
        with ThreadPoolExecutor(len(steps)) as threads:
            try:
                for index, step in enumerate(steps):
                    earlier = (other for other in steps[:index] if other.alone or step.alone)
                    after = [self._statuses[other.name] for other in earlier]
                    self._statuses[step.name] = threads.submit(self._run_when_ready, step, after)
                statuses = [status.result() for status in self._statuses.values()]
            finally:  # after Ctrl-C, nothing more starts
                self._ends_at = 0
                for group in list(self._running):
                    _kill(group)
        write_summary()
        return FAILED not in statuses and TIMED_OUT not in statuses

    def _run_when_ready(self, step: Step, after: Sequence[Future[str]]) -> str:
        wait(after)
        skip_reason = self._skip_reason(step)
        started = time.monotonic()
        status, note = (NOT_RUN, skip_reason) if skip_reason else self._execute(step)
        seconds = round(time.monotonic() - started)
        record("Steps", step=step.name, status=status, seconds=seconds, note=note)
        print(f"{step.name}: {status}, {seconds} s", flush=True)
        write_summary()
        return status

    def _skip_reason(self, step: Step) -> str:
        """Why the step cannot run, or nothing."""
        for need in step.needs:
            if self._statuses[need].result() != PASSED:
                return f"it needs {need}"
        if step.unavailable:
            return step.unavailable
        if not shutil.which(step.command[0]):
            return f"{step.command[0]} is not on PATH"
        return "no time was left" if time.monotonic() >= self._ends_at else ""

    def _execute(self, step: Step) -> tuple[str, str]:
        """The status, and the last line that a step printed if it did not pass."""
        limit = min(step.seconds, self._ends_at - time.monotonic())
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                step.command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
            self._running.add(process.pid)
            try:
                status = FAILED if process.wait(limit) else PASSED
            except subprocess.TimeoutExpired:
                status = TIMED_OUT
            _kill(process.pid)  # along with any server that it left
            self._running.discard(process.pid)
            with suppress(subprocess.TimeoutExpired):  # one that hangs in the driver cannot die
                process.wait(1)
            log.seek(0)
            output = log.read()
        with (out_folder() / "steps.log").open("a") as file:
            file.write(f"== {step.name}: {status}\n{output}\n")
        return status, "" if status == PASSED else output.strip().rpartition("\n")[2][:200]


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
