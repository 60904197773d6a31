"""Threads that work for the event loop.

`ThreadPoolExecutor` does this with two futures and several locks a call, which was a tenth of the
server's time at a thousand calls a second.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from roiserve.system.round_robin import RoundRobinQueue

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_NICENESS = 10
# Ticks and not seconds, so that a pause of the whole process does not count.
_TICK_SECONDS, _SLOW_TICKS, _STUCK_TICKS = 0.1, 2, 1200


@dataclass(eq=False, slots=True)
class _Task:
    caller: Hashable
    work: Callable[[], Any]
    future: asyncio.Future[Any]
    ticks: int = 0
    """How long it has been on a thread, in a `WatchedThreadPool`."""


class ThreadPool:
    """A pool of threads whose results a coroutine can await. Its callers take turns."""

    def __init__(self, count: int, name: str, low_priority: bool = False) -> None:
        """`low_priority` lowers the threads' priority, so that long work does not stall a model."""
        self._count, self._name, self._low_priority = count, name, low_priority
        self._waiting, self._lock = RoundRobinQueue[_Task](), threading.Lock()
        self._wake_ups = SimpleQueue[bool]()  # one for each task; False ends a thread
        self._running: dict[int, _Task] = {}  # by thread
        for _ in range(count):
            self._start_thread()

    async def run(self, work: Callable[[], _Result], caller: Hashable = None) -> _Result:
        """Runs `work` on a thread. If cancelled while it waits, it is dropped and freed at once."""
        future: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()
        task = _Task(caller, work, future)
        with self._lock:
            self._waiting.add(task)
        self._wake_ups.put(True)
        try:
            return await future
        finally:
            if future.cancelled():
                with self._lock:
                    self._waiting.discard(task)
            del task, future  # or an error's traceback would hold the work in a cycle

    def close(self) -> None:
        for _ in range(self._count):
            self._wake_ups.put(False)

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def _serve(self) -> None:
        thread = threading.get_ident()
        if self._low_priority:
            os.nice(_NICENESS)  # on Linux, that of this thread alone
        while self._wake_ups.get():
            with suppress(LookupError, RuntimeError):  # its caller has left, or the loop has closed
                _execute(*self._take(thread))
            if not self._finish(thread):
                return

    def _finish(self, thread: int) -> bool:
        """Notes that a thread's task has ended. Returns whether the thread is still needed."""
        self._running.pop(thread, None)
        return True

    def _take(self, thread: int) -> tuple[Callable[[], Any], asyncio.Future[Any]]:
        with self._lock:
            if not self._waiting:
                raise LookupError
            task = self._running[thread] = self._waiting.pop_next_item()
        return task.work, task.future


class WatchedThreadPool(ThreadPool):
    """A pool for work that cannot be interrupted, and whose cost is not known beforehand.

    A task that proves slow keeps its thread, and a spare one takes that thread's place. If every
    thread is taken and none finishes for two minutes, the pool reports that it is stuck.
    """

    def __init__(
        self,
        count: int,
        name: str,
        set_stuck: Callable[[str, bool], None],
        spares: int = 0,
        low_priority: bool = False,
    ) -> None:
        """`set_stuck` is given the pool's name and its new state, on the event loop."""
        self._set_stuck, self._spares = set_stuck, spares
        self._slow: dict[int, _Task] = {}  # by thread, of those that have been replaced
        self._is_ticking = self._is_stuck = self._is_closed = False
        super().__init__(count, name, low_priority)

    async def run(self, work: Callable[[], _Result], caller: Hashable = None) -> _Result:
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        return await super().run(work, caller)

    def count_slow_tasks(self, caller: Hashable) -> int:
        if not self._slow:
            return 0
        with self._lock:
            return sum(task.caller == caller for task in self._slow.values())

    def close(self) -> None:
        self._is_closed = True
        super().close()

    def _finish(self, thread: int) -> bool:
        with self._lock:
            self._running.pop(thread, None)
            return self._slow.pop(thread, None) is None

    def _tick(self) -> None:
        if self._is_closed:
            return
        with self._lock:
            for thread, task in list(self._running.items()):
                task.ticks += 1
                if task.ticks >= _SLOW_TICKS and len(self._slow) < self._spares:
                    with suppress(RuntimeError):  # the system allows no more threads
                        self._start_thread()
                        self._slow[thread] = self._running.pop(thread)
            stuck_threads = sum(task.ticks >= _STUCK_TICKS for task in self._running.values())
            self._is_ticking = bool(self._running or self._waiting)
        if (is_stuck := stuck_threads == self._count) != self._is_stuck:
            self._is_stuck = is_stuck
            self._set_stuck(self._name, is_stuck)
            if is_stuck:
                _log.error("Every thread named %r is stuck, so health checks fail", self._name)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)


def _execute(work: Callable[[], Any], future: asyncio.Future[Any]) -> None:
    in_loop = future.get_loop().call_soon_threadsafe
    try:
        result = work()
    except BaseException as error:
        in_loop(_settle, future, future.set_exception, error)
        del future  # as in `run`
    else:
        in_loop(_settle, future, future.set_result, result)


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], value: object) -> None:
    if not future.cancelled():
        setter(value)
