"""Failures that the user can put right. Their messages name the cause and need no traceback."""


class RoiserveError(Exception):
    """The base of every such failure."""


class ImageError(RoiserveError):
    """The bytes are not an image that we read."""


class ModelError(RoiserveError):
    """A model cannot be found, fetched, read or run as asked."""


class DataError(RoiserveError):
    """A labelled folder, or the state of a training run, cannot be used."""


class RequestError(RoiserveError):
    """A request's setting is out of range."""


class UnknownModelError(RoiserveError):
    """A request names a model that is not being served."""


class CapacityError(RoiserveError):
    """A request is more than the server takes, now or ever."""


class DeadlineError(RoiserveError):
    """A request cannot be answered by its deadline."""


class NotServingError(RoiserveError):
    """The server is starting, stopping or has failed. Another try, or another replica, may do."""


class DeviceMemoryError(CapacityError):
    """A batch does not fit in the device's memory."""


class DeviceFailure(RoiserveError):
    """A device has failed or hangs, and only a new process can use it again."""
