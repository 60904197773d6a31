"""Each request's line in the log."""

import logging
import time

from roiserve.core.errors import Code
from roiserve.core.requests import Call
from roiserve.core.results import Failure, Result

_log = logging.getLogger("roiserve.requests")


def log_request(call: Call, outcome: Result | Failure) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        fields = describe_request(call, outcome)
        fields["seconds"] = round(time.monotonic() - call.arrived, 4)
        timings = {stage: round(seconds, 4) for stage, seconds in call.spans.items()}
        _log.debug("Answered", extra={"fields": {**fields, "timings": timings}})


def describe_request(call: Call, outcome: Result | Failure) -> dict[str, str | int | float]:
    """What is known of a request that has ended. None of it is a caller's text."""
    code = Code.OK if isinstance(outcome, Result) else outcome.code
    fields: dict[str, str | int | float] = {"model": call.model, "code": code.name}
    if isinstance(outcome, Failure) and outcome.reason:
        fields["reason"] = outcome.reason
    if call.model:
        fields |= {"model_version": call.model_version, "bytes": call.image_bytes}
    if call.image_size:
        fields |= {"width": call.image_size.width, "height": call.image_size.height}
    if isinstance(outcome, Result):
        fields["batch_size"] = outcome.batch_size
    return fields
