"""The HTTP port: Starlette's routes, served by uvicorn on the server's own event loop."""

import asyncio
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from roiserve.api.http.detection import detection_routes
from roiserve.api.http.endpoints import Endpoints, error_response
from roiserve.api.http.open_inference import open_inference_routes
from roiserve.api.http.static import static_routes
from roiserve.api.ports import Listening, host_and_port, listen
from roiserve.api.security import Tls, Tokens
from roiserve.core.errors import Code, quoted
from roiserve.core.results import Failure
from roiserve.service.service import Service

_KEEP_ALIVE_SECONDS = 75  # longer than a proxy keeps an idle connection, so that it closes first
_MAX_HEADER_BYTES = 1 << 16


def http_application(service: Service, tokens: Tokens | None) -> Starlette:
    endpoints = Endpoints(service, tokens)
    routes = [
        *detection_routes(endpoints),
        *open_inference_routes(endpoints),
        *static_routes(endpoints),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(http: HttpRequest, error: Any) -> Response:
    path = quoted(http.scope["path"])
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        failure = Failure(Code.INVALID_ARGUMENT, f"{path} takes {error.headers['Allow']}")
    else:
        failure = Failure(Code.NOT_FOUND, f"there is no {path}; /openapi.json lists the routes")
    response = error_response(failure, error.status_code)
    response.headers.update(error.headers or {})
    return response


class _BoundedHeaders(HttpToolsProtocol):
    """uvicorn's protocol, which by itself would buffer headers of any size."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {_MAX_HEADER_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to the app, which drains every port together."""
        yield


class HttpPort:
    """The `Port` of HTTP."""

    def __init__(self, service: Service, listening: Listening, port: int) -> None:
        """Raises if the port is in use, so that nobody waits for the models to find that out."""
        if not listening.is_shared:
            listen(listening.host, port, "--http-port").close()
        self._host, self._port, self._is_shared = listening.host, port, listening.is_shared
        self._scheme = "https" if listening.tls else "http"
        config = uvicorn.Config(
            http_application(service, listening.tokens),
            http=_BoundedHeaders,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            log_config=None,
            log_level=logging.ERROR,  # its warnings are about callers' faults
            access_log=False,
            **_tls_settings(listening.tls),
        )
        # Its warnings, too, are about callers' faults, and they quote from the form.
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
        self._server = _Uvicorn(config)
        self._serving: asyncio.Task[None] | None = None

    async def open(self) -> str:
        listener = listen(self._host, self._port, "--http-port", self._is_shared)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        return f"{self._scheme}://{host_and_port(self._host, listener.getsockname()[1])}/"

    async def close(self) -> None:
        self._server.should_exit = True
        if self._serving:
            await self._serving

    async def abort(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()


def _tls_settings(tls: Tls | None) -> dict[str, Any]:
    if tls is None:
        return {}
    settings: dict[str, Any] = {"ssl_certfile": tls.certificate, "ssl_keyfile": tls.key}
    if tls.client_ca:
        settings |= {"ssl_ca_certs": str(tls.client_ca), "ssl_cert_reqs": ssl.CERT_REQUIRED}
    return settings
