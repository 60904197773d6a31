"""Reads users' files in a child process, under limits on time and memory.

A few bytes of a pickle or a configuration can stand for any amount of work, in more ways than a
parser can list. A damaged file can also crash a library's reader.
"""

import math
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from roiserve.core.errors import ModelError

_Result = TypeVar("_Result")
# Each child is forked from a process that has imported these once.
_PRELOADED_MODULES = ["roiserve.convert.importers.rcnn.from_file", "scipy.io"]


class ResourceLimits(NamedTuple):
    cpu_seconds: float
    memory_bytes: int


class ResourceLimitError(ModelError):
    """The reader went past a limit, or crashed."""


def run_with_limits(read: Callable[[], _Result], limits: ResourceLimits) -> _Result:
    """Gives a picklable call's result, or raises its error or a `ResourceLimitError`."""
    context = get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_read_and_send, args=(read, limits, sender), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            outcome = receiver.recv()
        except EOFError:
            child.join()
            raise ResourceLimitError(_cause_of_exit(child.exitcode or 0, limits)) from None
        finally:
            child.kill()
    if isinstance(outcome, Exception):
        raise outcome
    return cast(_Result, outcome)


def _cause_of_exit(status: int, limits: ResourceLimits) -> str:
    if status == -signal.SIGXCPU:
        return f"reading it takes more than {limits.cpu_seconds:.0f} seconds"
    ending = signal.Signals(-status).name if status < 0 else f"status {status}"
    return f"its reader ended with {ending}"


def _read_and_send(read: Callable[[], object], limits: ResourceLimits, sender: Connection) -> None:
    _apply(limits)
    try:
        outcome = read()
    except Exception as error:
        outcome = error
        if _was_for_memory(error):
            outcome = ResourceLimitError(f"it asks for more than {limits.memory_bytes >> 20} MiB")
    sender.send(outcome)


def _was_for_memory(error: BaseException | None) -> bool:
    """A reader may have put the cause in words of its own."""
    while error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # PyTorch's
            return True
        error = error.__context__
    return False


def _apply(limits: ResourceLimits) -> None:
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    by_kind = {
        resource.RLIMIT_DATA: data_pages * resource.getpagesize() + limits.memory_bytes,
        resource.RLIMIT_CPU: math.ceil(time.process_time() + limits.cpu_seconds),
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in by_kind.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
