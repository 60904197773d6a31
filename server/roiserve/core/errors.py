"""Failures that the user can put right. Their messages name the cause and need no traceback."""

from enum import IntEnum


class Code(IntEnum):
    """How a request ended. The names and numbers are gRPC's, and every protocol reports them."""

    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RoiserveError(Exception):
    """The base of every such failure."""


class ModelError(RoiserveError):
    """A model cannot be found, fetched, read or run as asked."""


class DataError(RoiserveError):
    """A labelled folder, or the state of a training run, cannot be used."""


class NoAnnotationsError(DataError):
    """A folder has no labels of any kind."""


class DeviceFailure(RoiserveError):
    """A device has failed or hangs, and only a new process can use it again."""


class Refusal(RoiserveError):
    """A request is turned away."""

    code: Code
    reason: str
    """Its label in the metrics."""


class ImageError(Refusal):
    """The bytes are not an image that we read."""

    code, reason = Code.INVALID_ARGUMENT, "bad_image"


class RequestError(Refusal):
    """A request's setting is out of range."""

    code, reason = Code.INVALID_ARGUMENT, "bad_request"


class UnknownModelError(Refusal):
    """A request names a model that is not being served."""

    code, reason = Code.NOT_FOUND, "unknown_model"


class TooLargeError(Refusal):
    """A request is more than the server ever takes."""

    code, reason = Code.RESOURCE_EXHAUSTED, "too_large"


class QueueFullError(Refusal):
    """A request is more than the server takes just now."""

    code, reason = Code.RESOURCE_EXHAUSTED, "queue_full"


class UploadError(Refusal):
    """A message on its way in has stalled, or does not fit beside the others."""

    code, reason = Code.RESOURCE_EXHAUSTED, "upload_shed"


class DeviceMemoryError(Refusal):
    """A batch does not fit in the device's memory."""

    code, reason = Code.RESOURCE_EXHAUSTED, "out_of_memory"


class PrecisionOverflowError(Refusal):
    """A value in the model was too large for fp16, so its answer would be wrong."""

    code, reason = Code.INTERNAL, "overflow"


class DeadlineError(Refusal):
    """A request cannot be answered by its deadline."""

    code, reason = Code.DEADLINE_EXCEEDED, "deadline"


class NotServingError(Refusal):
    """The server is not ready, or has failed. Another try, or another replica, may do."""

    code, reason = Code.UNAVAILABLE, "not_serving"


def quoted(text: str) -> str:
    """A caller's text, made short and of one line, for an error that goes back to that caller."""
    return repr(text[:100])
