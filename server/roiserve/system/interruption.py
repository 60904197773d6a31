"""Ends a task's wait from outside, with an error that says why."""

import asyncio
from typing import Self


class Interruptible:
    """A block of a coroutine that another task, or a timer, can end with an error.

    It works as `asyncio.timeout` does, by cancelling the task, but for any cause.
    """

    __slots__ = ("_error", "_task")

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        self._error: Exception | None = None
        return self

    def interrupt(self, error: Exception) -> None:
        """Makes the block raise `error`. Only the first call counts, and none after the block."""
        if self._task and not self._error:
            self._error = error
            self._task.cancel()

    def __exit__(self, *exception: object) -> None:
        task, self._task = self._task, None
        if not (task and self._error):
            return
        is_cancelled_too = task.uncancel() > 0
        try:
            if exception[0] is asyncio.CancelledError and not is_cancelled_too:
                raise self._error from None
        finally:
            self._error = None  # or its traceback would hold the block's data in a cycle
