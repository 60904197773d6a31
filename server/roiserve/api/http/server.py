"""The HTTP port: Starlette's routes, served by uvicorn on the server's own event loop."""

import asyncio
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from roiserve.api.http.cors import cross_origin_middleware
from roiserve.api.http.detection import detection_routes
from roiserve.api.http.endpoints import EndpointFactory, error_response
from roiserve.api.http.listener import Listener
from roiserve.api.http.open_inference import open_inference_routes
from roiserve.api.http.protocol import HttpProtocol
from roiserve.api.http.static import static_routes
from roiserve.api.ports import PortSettings, host_and_port, listen
from roiserve.api.security import Tls
from roiserve.core.errors import Code, RoiserveError, quoted
from roiserve.core.results import Failure
from roiserve.service.service import Service


def http_application(service: Service, settings: PortSettings) -> Starlette:
    endpoints = EndpointFactory(service, settings.tokens)
    routes = [
        *detection_routes(endpoints),
        *open_inference_routes(endpoints),
        *static_routes(endpoints),
    ]
    return Starlette(
        routes=routes,
        middleware=cross_origin_middleware(service, settings.origins),
        exception_handlers={HTTPException: _no_such_route},
    )


async def _no_such_route(http: HttpRequest, error: Any) -> Response:
    path = quoted(http.scope["path"])
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        failure = Failure(Code.INVALID_ARGUMENT, f"{path} takes {error.headers['Allow']}")
    else:
        failure = Failure(Code.NOT_FOUND, f"there is no {path}; /openapi.json lists the routes")
    response = error_response(failure, error.status_code)
    response.headers.update(error.headers or {})
    return response


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to the app, which drains every port together."""
        yield


class HttpPort:
    """The HTTP server. `api/server.py` opens and drains it."""

    def __init__(self, service: Service, settings: PortSettings, port: int) -> None:
        self._host, self._port, self._is_shared = settings.host, port, settings.uses_reuseport
        self._scheme = "https" if settings.tls else "http"
        config = uvicorn.Config(
            http_application(service, settings),
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level=logging.ERROR,  # its warnings are about callers' faults
            access_log=False,
            **_tls_config(settings.tls),
        )
        # Its warnings, too, are about callers' faults, and they quote from the form.
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
        self._server = _Uvicorn(config)
        self._new_protocol = partial(HttpProtocol, self._server, service.uploads)
        self._listener: Listener | None = None

    async def open(self) -> str:
        """Starts to take calls, and returns the URL for callers."""
        config = self._server.config
        try:
            config.load()
        except OSError as error:
            raise RoiserveError(f"cannot use --tls-cert and --tls-key: {error}") from None
        server_socket = listen(self._host, self._port, "--http-port", self._is_shared)
        # With no socket of its own, uvicorn keeps the date header and drains the connections.
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))
        self._listener = Listener(server_socket, config.ssl, self._new_protocol)
        return f"{self._scheme}://{host_and_port(self._host, server_socket.getsockname()[1])}/"

    async def close(self) -> None:
        if self._listener:
            await self._listener.close()
            self._server.should_exit = True
            await self._serving

    async def abort(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()


def _tls_config(tls: Tls | None) -> dict[str, Any]:
    if tls is None:
        return {}
    config: dict[str, Any] = {"ssl_certfile": tls.certificate, "ssl_keyfile": tls.key}
    if tls.client_ca:
        config |= {"ssl_ca_certs": str(tls.client_ca), "ssl_cert_reqs": ssl.CERT_REQUIRED}
    return config
