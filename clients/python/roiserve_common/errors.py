"""The one exception that a client's call raises."""

from importlib.util import find_spec

import grpc


class Error(Exception):
    """A call failed. `code` says how, and the message says why."""

    def __init__(self, code: grpc.StatusCode, message: str, request_id: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.request_id = request_id
        """The id in the server's log, if the server ended the call."""

    def __str__(self) -> str:
        return str(self.args[1])


class MissingExtra(Error):
    """An optional package is not installed, which is no fault of the input."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, message)

    def __reduce__(self) -> tuple[type[Error], tuple[str]]:
        return type(self), (str(self),)


def require_extra(subject: str, module: str, extra: str = "", package: str = "") -> None:
    if not find_spec(module):
        needed = f"the extra [{extra}]" if extra else module
        raise MissingExtra(f"{subject} needs {needed}, so run: pip install {package or module}")


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)
