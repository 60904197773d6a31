"""The time limit on a device's work."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from roiserve.system.interruption import Interruptible

_Result = TypeVar("_Result")
_TICKS = 20


class Watchdog:
    """Ends waits that take too long.

    It counts the ticks of a timer, and does not read a clock. So a pause of the whole process, by
    SIGSTOP or in a frozen container, counts as one tick however long it is.
    """

    def __init__(
        self, seconds: float, should_pause_timer: Callable[[], bool] = lambda: False
    ) -> None:
        """Time does not count while `should_pause_timer` holds."""
        self.seconds, self._should_pause_timer = seconds, should_pause_timer
        self._ticks_waited: dict[Interruptible, int] = {}
        self._is_ticking = False

    async def watch(self, work: Awaitable[_Result]) -> _Result:
        """Waits for `work`, or raises `TimeoutError`."""
        with Interruptible() as wait:
            self._ticks_waited[wait] = 0
            if not self._is_ticking:
                self._tick()
            try:
                return await work
            finally:
                del self._ticks_waited[wait]

    def _tick(self) -> None:
        for wait, ticks in self._ticks_waited.items():
            if self._should_pause_timer():
                break
            if ticks == _TICKS:
                wait.interrupt(TimeoutError())
            self._ticks_waited[wait] = ticks + 1
        self._is_ticking = bool(self._ticks_waited)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(self.seconds / _TICKS, self._tick)
