"""How a request ends, in no protocol's terms: with a result, or with a failure."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roiserve.core.errors import Code, Refusal
from roiserve.core.images import Size
from roiserve.core.instances import Instances

_log = logging.getLogger(__name__)


class FrontEnd(NamedTuple):
    """Which of a server's front ends answered. A client can spread its calls by this."""

    number: int
    total: int


class Result(NamedTuple):
    """What was found in one image, and by which model."""

    model: str
    digest: str
    """The SHA-256 of the model's weights."""
    size: Size
    """The size of the upright image."""
    instances: Instances
    batch_size: int
    """How many images, this one included, the model ran together."""
    model_version: str
    """A digest of the model's weights, settings and precision."""
    request_id: str
    timings: Mapping[str, float]
    """The seconds that the request has spent in each stage so far."""
    masks: Sequence[str] | None = None
    """Each object's mask in the upright image, as the `counts` of COCO's compressed RLE."""
    front_end: FrontEnd | None = None
    polygons: Sequence[str] | None = None
    """Each mask's polygons, as JSON. As lists, they would take ten times the memory."""


class Failure(NamedTuple):
    """Why a request has no result.

    It is a value and not an exception, since a traceback would keep the request's image alive.
    """

    code: Code
    cause: str
    """For the caller to read."""
    reason: str = ""
    """Its label in the metrics, if it is a refusal."""

    @classmethod
    def from_error(cls, error: BaseException) -> "Failure":
        """Passes on a refusal's message. Any other error goes to the log, and not to the caller."""
        if isinstance(error, Refusal):
            return cls(error.code, str(error), error.reason)
        _log.error("A request failed", exc_info=error)
        return cls(Code.INTERNAL, "the request failed; the server's log has the cause")
