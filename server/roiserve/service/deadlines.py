"""The one place that judges a request's deadline, and tells an expiry from a cancellation."""

import asyncio
import math
import time
from contextlib import AbstractAsyncContextManager, nullcontext

from roiserve.core.errors import Code, DeadlineError
from roiserve.core.requests import Call
from roiserve.core.results import Failure

_CLOCK_SLACK = 0.02  # a caller's own timer cancels the call about when ours would
_CANCELLED = Failure(Code.CANCELLED, "the caller left")
_EXPIRED = Failure.from_error(DeadlineError("the deadline passes before the model can answer"))


def job_deadline(call: Call, queue_timeout: float, expected_seconds: float) -> float:
    """The time by which the scheduler must finish. Raises if its backlog would take longer."""
    deadline = min(call.deadline, call.arrived + queue_timeout)
    if expected_seconds and time.monotonic() + expected_seconds > deadline:
        raise DeadlineError(
            f"the queue takes about {expected_seconds:.3g} s, which is past the deadline"
        )
    return deadline


def until_deadline(call: Call) -> AbstractAsyncContextManager[object]:
    """A context that raises `TimeoutError` once the caller has stopped waiting."""
    if call.deadline == math.inf:
        return nullcontext()
    return asyncio.timeout(call.deadline - time.monotonic())


def to_failure(call: Call, error: BaseException) -> Failure:
    """Why a request ended, given what was raised in its task."""
    if isinstance(error, TimeoutError):  # from `until_deadline`, or from the scheduler
        return _EXPIRED
    if isinstance(error, asyncio.CancelledError):
        has_expired = time.monotonic() > call.deadline - _CLOCK_SLACK
        return _EXPIRED if has_expired else _CANCELLED
    return Failure.from_error(error)
