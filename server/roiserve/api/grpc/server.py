"""The gRPC port: its services, its limits, TLS and the check of tokens."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from roiserve.api import connections
from roiserve.api.grpc.detection import detection_service
from roiserve.api.grpc.handlers import HandlerFactory, abort
from roiserve.api.grpc.health_and_reflection import (
    HEALTH_SERVICE,
    health_service,
    reflection_service,
)
from roiserve.api.grpc.open_inference.service import INFERENCE_SERVICE, open_inference_service
from roiserve.api.grpc.read_throttle import WINDOW_BYTES
from roiserve.api.grpc.upload_meter import Context
from roiserve.api.ports import PortSettings, host_and_port, listen_error
from roiserve.api.security import UNAUTHENTICATED_FAILURE, Tls, Tokens
from roiserve.service.service import Service
from roiserve_common.limits import MAX_IMAGE_BYTES
from roiserve_common.proto import SERVICE

_APIS = (SERVICE, INFERENCE_SERVICE)
_FOREVER_SECONDS = 1e6
_MAX_PENDING_CALLS = 1 << 15
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_IMAGE_BYTES + (1 << 16)),
    # A caller may send this much of a call ahead of our reads. Probing would raise it without end.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
    # Or each connection would keep a buffer as large as its fastest read.
    ("grpc.experimental.tcp_max_read_buffer_size", 1 << 18),
    # A burst waits in its client. gRPC would cancel the calls that we have not reached, uncounted.
    ("grpc.max_concurrent_streams", 2048),
    ("grpc.http.overload_protection", 0),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    # Pings find the peers that have vanished, in both directions. A caller may ping as it likes.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 25_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)


class GrpcPort:
    """The gRPC server. `api/server.py` opens and drains it."""

    def __init__(self, service: Service, settings: PortSettings) -> None:
        self._settings = settings
        handshake_seconds = connections.FIRST_REQUEST_TICKS * connections.TICK_SECONDS
        options = [
            *_OPTIONS,
            # By default, a second server would quietly share the port.
            ("grpc.so_reuseport", int(settings.uses_reuseport)),
            ("grpc.max_allowed_incoming_connections", connections.max_connections()),
            ("grpc.server_handshake_timeout_ms", round(1000 * handshake_seconds)),
        ]
        if seconds := settings.max_connection_age_seconds:
            options.append(("grpc.max_connection_age_ms", round(1000 * seconds)))
        handlers = HandlerFactory(service)
        self._server = grpc.aio.server(
            handlers=[
                detection_service(handlers),
                open_inference_service(handlers),
                health_service(handlers, _APIS),
                reflection_service(handlers, _APIS),
            ],
            interceptors=[_TokenInterceptor(settings.tokens, handlers)] if settings.tokens else [],
            options=options,
        )

    async def open(self) -> str:
        """Starts to take calls, and returns the address for callers."""
        host, port, tls = self._settings.host, self._settings.port, self._settings.tls
        address = host_and_port(host, port)
        try:
            if tls:
                port = self._server.add_secure_port(address, _credentials(tls))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise listen_error(host, port, "--port") from None
        await self._server.start()
        return host_and_port(host, port)

    async def close(self) -> None:
        await self._server.stop(_FOREVER_SECONDS)

    async def abort(self) -> None:
        await self._server.stop(None)


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    identity = tls.key.read_bytes(), tls.certificate.read_bytes()
    trusted = tls.client_ca.read_bytes() if tls.client_ca else None
    return grpc.ssl_server_credentials([identity], trusted, require_client_auth=bool(trusted))


class _TokenInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call with no token before reading its message. Health stays open, for probes."""

    def __init__(self, tokens: Tokens, handlers: HandlerFactory) -> None:
        self._tokens, self._handlers = tokens, handlers

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        authorization = dict(details.invocation_metadata or ()).get("authorization", "")
        is_health = details.method.startswith(f"/{HEALTH_SERVICE}/")
        if is_health or self._tokens.accepts(str(authorization)):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: Any, context: Context) -> None:
        call = self._handlers.open_call(context)
        await abort(context, self._handlers.service.record_failure(call, UNAUTHENTICATED_FAILURE))
