"""The middleware that refuses foreign web pages, and gives CORS headers to the allowed ones."""

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from roiserve.api.http.endpoints import error_response
from roiserve.api.http.open_inference import JSON_LENGTH_HEADER
from roiserve.api.origins import OriginPolicy
from roiserve.service.service import Service
from roiserve_common.protocol import REQUEST_ID_HEADER

_EXPOSED_HEADERS = (REQUEST_ID_HEADER, JSON_LENGTH_HEADER, "retry-after", "server-timing")


def cross_origin_middleware(service: Service, origins: OriginPolicy) -> list[Middleware]:
    check = Middleware(_OriginMiddleware, service, origins)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins.allowed,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=_EXPOSED_HEADERS,
    )
    return [check, cors] if origins.allowed else [check]


class _OriginMiddleware:
    """Refuses and counts a foreign request, on any route, before its body is read."""

    def __init__(self, app: ASGIApp, service: Service, origins: OriginPolicy) -> None:
        self._app, self._service, self._origins = app, service, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        failure = self._origins.check(
            host=headers.get(b"host", b"").decode("latin-1"),
            origin=headers.get(b"origin", b"").decode("latin-1"),
            fetch_site=headers.get(b"sec-fetch-site", b"").decode("latin-1"),
        )
        if failure is None:
            await self._app(scope, receive, send)
            return
        http = HttpRequest(scope)
        self._service.record_failure(self._service.open_call(http.client, http.headers), failure)
        await error_response(failure)(scope, receive, send)
