"""A child process for autotuning, since a faulty kernel can crash or hang whatever runs it."""

import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Self, TypeVar, cast

from roiserve.core.errors import DeviceMemoryError, RoiserveError
from roiserve.engines.autotune.errors import (
    CandidateError,
    OutOfResourcesError,
    TransientCandidateError,
)
from roiserve.system.subprocesses import child_command

_Result = TypeVar("_Result")


def run_in_process(call: Callable[[], _Result]) -> _Result:
    """Returns the result of a call in this process, or raises `CandidateError`."""
    try:
        return call()
    except DeviceMemoryError as error:
        raise OutOfResourcesError(str(error)) from None
    except RoiserveError as error:
        raise CandidateError(str(error).splitlines()[0]) from None
    except Exception as error:
        raise CandidateError(f"{type(error).__name__}: {error}".splitlines()[0]) from None


class ChildProcess:
    """Runs calls in a child. After a failure CUDA may be unusable, so the next gets a new child."""

    def __init__(self, time_limit: float = 180) -> None:
        self._time_limit = time_limit
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Returns the result of a call that can be pickled, or raises `CandidateError`."""
        try:
            child = self._child or self._start()
        except OSError as error:
            raise OutOfResourcesError(f"no process can be started: {error}") from None
        try:
            self._connection.send((call, self._time_limit))
            outcome = self._connection.recv()
        except (EOFError, OSError):
            outcome = self._exit_error(child.wait())
        if isinstance(outcome, CandidateError):
            self.close()
            raise outcome
        return cast(_Result, outcome)

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, childs_end = Pipe()
        with childs_end:
            self._child = subprocess.Popen(
                child_command(__name__, str(childs_end.fileno())),
                pass_fds=[childs_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # the terminal's signals are meant for the server
            )
        return self._child

    def _exit_error(self, status: int) -> CandidateError:
        if status == -signal.SIGALRM:
            return TransientCandidateError(f"its trial took over {self._time_limit:g} seconds")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        # It is the kernel that kills, when the host is short of memory.
        kind = TransientCandidateError if status == -signal.SIGKILL else CandidateError
        return kind(f"its trial crashed ({cause})")

    def close(self) -> None:
        if self._child:
            self._connection.close()
            self._child.kill()
            self._child.wait()
            self._child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _answer_calls(connection: Connection) -> None:
    with suppress(EOFError, BrokenPipeError):
        while True:
            call, time_limit = connection.recv()
            # SIGALRM ends this process wherever it hangs.
            signal.setitimer(signal.ITIMER_REAL, time_limit)
            try:
                outcome = run_in_process(call)
            except CandidateError as error:
                outcome = error
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(outcome)


if __name__ == "__main__":
    _answer_calls(Connection(int(sys.argv[1])))
