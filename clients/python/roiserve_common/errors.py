"""The one exception that a client's call raises."""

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


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)
