"""The one exception that a call raises."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc


class Error(Exception):
    """A call failed. `code` says how, and the message says why."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


@contextmanager
def explained(target: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        message = error.details() or error.code().name
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            message = (
                f"no server answers at {target}. Start one with `roiserve serve` and wait until "
                f"it is ready, or check the address. (gRPC says: {message})"
            )
        raise Error(error.code(), message) from None
