"""A child process for trials, since a faulty kernel can crash or hang whatever runs it."""

import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Self, TypeVar, cast

from roiserve.core.errors import DeviceMemoryError, RoiserveError
from roiserve.engines.autotune.selection import NoRoomError, TransientTrialError, TrialError
from roiserve.system.subprocesses import child_command

_Result = TypeVar("_Result")


def run_here(call: Callable[[], _Result]) -> _Result:
    """Returns the result of a call in this process, or raises `TrialError`."""
    try:
        return call()
    except DeviceMemoryError as error:
        raise NoRoomError(str(error)) from None
    except RoiserveError as error:
        raise TrialError(str(error).splitlines()[0]) from None
    except Exception as error:
        raise TrialError(f"{type(error).__name__}: {error}".splitlines()[0]) from None


class TrialProcess:
    """Runs calls in a child. After a failure CUDA may be unusable, so the next gets a new child."""

    def __init__(self, time_limit: float = 180) -> None:
        self._time_limit = time_limit
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Returns the result of a call that can be pickled, or raises `TrialError`."""
        try:
            child = self._child or self._start()
        except OSError as error:
            raise NoRoomError(f"no process can be started: {error}") from None
        try:
            self._connection.send((call, self._time_limit))
            outcome = self._connection.recv()
        except (EOFError, OSError):
            outcome = self._error_of_exit(child.wait())
        if isinstance(outcome, TrialError):
            self.close()
            raise outcome
        return cast(_Result, outcome)

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                child_command(__name__, str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # the terminal's signals are meant for the server
            )
        return self._child

    def _error_of_exit(self, status: int) -> TrialError:
        if status == -signal.SIGALRM:
            return TransientTrialError(f"its trial took over {self._time_limit:g} seconds")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        # It is the kernel that kills, when the host is short of memory.
        kind = TransientTrialError if status == -signal.SIGKILL else TrialError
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
                outcome = run_here(call)
            except TrialError as error:
                outcome = error
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(outcome)


if __name__ == "__main__":
    _answer_calls(Connection(int(sys.argv[1])))
