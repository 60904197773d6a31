"""What every HTTP route shares: the call's record, its token and its errors."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from roiserve.api.security import UNAUTHENTICATED_FAILURE, Tokens
from roiserve.core.errors import Code, DeviceMemoryError, TooLargeError
from roiserve.core.requests import Call, Request
from roiserve.core.results import Failure, Result
from roiserve.service.deadlines import to_failure
from roiserve.service.service import Service
from roiserve.service.uploads import Upload
from roiserve_common.protocol import REQUEST_ID_HEADER

Handler = Callable[[HttpRequest, Call], Awaitable[Response | Failure]]
Endpoint = Callable[[HttpRequest], Awaitable[Response]]

_STATUS_BY_CODE = {
    Code.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Code.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    Code.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Code.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Code.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    Code.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    Code.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
# HTTP has more than one status for what gRPC calls RESOURCE_EXHAUSTED.
_STATUS_BY_REASON = {
    TooLargeError.reason: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    DeviceMemoryError.reason: HTTPStatus.SERVICE_UNAVAILABLE,
}
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}


class ParsedRequest(NamedTuple):
    """A request as a route has read it, and how that route writes the result."""

    request: Request
    encode: Callable[[Result], Response]


def error_response(failure: Failure, status: int | None = None) -> Response:
    """The failure as JSON, in the form that `detect --json` gives it."""
    status = status or _STATUS_BY_REASON.get(failure.reason) or _STATUS_BY_CODE[failure.code]
    body = {"error": failure.cause, "code": failure.code.name}
    return JSONResponse(body, status, _HEADERS_BY_STATUS.get(status))


class EndpointFactory:
    """Makes Starlette's endpoints of our handlers."""

    def __init__(self, service: Service, tokens: Tokens | None) -> None:
        self.service, self._tokens = service, tokens

    def endpoint(self, handler: Handler) -> Endpoint:
        """An endpoint that checks the token before any body is read, and answers errors in JSON."""

        async def respond(http: HttpRequest, call: Call) -> Response | Failure:
            if self._tokens and not self._tokens.accepts(http.headers.get("authorization", "")):
                return self.service.record_failure(call, UNAUTHENTICATED_FAILURE)
            try:
                return await handler(http, call)
            except Exception as error:
                return to_failure(call, error)

        async def serve(http: HttpRequest) -> Response:
            call = self.service.open_call(http.client, http.headers)
            reply = await respond(http, call)
            response = error_response(reply) if isinstance(reply, Failure) else reply
            response.headers[REQUEST_ID_HEADER] = call.id
            if call.spans:
                response.headers["server-timing"] = _server_timing(call)
            return response

        return serve

    def lookup(self, describe: Callable[[HttpRequest], object]) -> Endpoint:
        """An endpoint that only asks about the server, and replies with JSON."""

        async def handler(http: HttpRequest, _: Call) -> Response:
            return JSONResponse(describe(http))

        return self.endpoint(handler)

    def detection(
        self, read: Callable[[HttpRequest, Call, Upload], Awaitable[ParsedRequest]]
    ) -> Endpoint:
        """An endpoint that sends what `read` returns through the service."""

        async def read_request(http: HttpRequest, call: Call) -> ParsedRequest:
            with Upload(self.service.uploads) as upload:
                return await read(http, call, upload)

        async def handler(http: HttpRequest, call: Call) -> Response | Failure:
            parsed = await self.service.receive(call, read_request(http, call))
            if isinstance(parsed, Failure):
                return parsed
            return await self.service.detect(call, *parsed)

        return self.endpoint(handler)


def _server_timing(call: Call) -> str:
    """The standard header that gives each stage's milliseconds, which browsers can show."""
    return ", ".join(f"{stage};dur={1000 * seconds:.2f}" for stage, seconds in call.spans.items())
