"""The metrics port: Prometheus's metrics, and the probes.

It has threads of its own, so it answers while the models load, and needs neither TLS nor a token.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app

from roiserve.api import connections
from roiserve.api.ports import PortSettings, listen
from roiserve.core.health import Health
from roiserve.system.heartbeat import Heartbeat


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: Any, **__: Any) -> None:
        """Probes are too frequent to log."""


class _Server(ThreadingMixIn, WSGIServer):
    """A WSGI server on a socket that is listening already.

    A connection carries one request, so each counts as idle until it closes.
    """

    daemon_threads = True

    def __init__(self, listener: socket.socket) -> None:
        self.server_name, self.server_port = listener.getsockname()[:2]
        super().__init__((self.server_name, self.server_port), _QuietHandler, False)
        self.socket.close()
        self.socket = listener
        self.setup_environ()
        self._idle, self._ticked_at = connections.IdleConnections(), time.monotonic()
        self._slots = threading.Semaphore(connections.MAX_METRICS_CONNECTIONS)

    def process_request(self, request: Any, client_address: Any) -> None:
        if not self._slots.acquire(blocking=False):
            self._idle.evict_oldest()
            self._slots.acquire()
        self._idle.add(request, connections.FIRST_REQUEST_TICKS)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._idle.discard(request)
        super().shutdown_request(request)
        self._slots.release()

    def service_actions(self) -> None:
        if time.monotonic() - self._ticked_at >= connections.TICK_SECONDS:
            self._ticked_at = time.monotonic()
            self._idle.tick()

    def handle_error(self, *_: Any) -> None:
        """A caller who leaves or falls silent is no fault of the server's."""


@contextmanager
def serve_metrics(
    registry: CollectorRegistry, health: Health, settings: PortSettings
) -> Iterator[int]:
    """Serves /metrics, /livez and /readyz, and yields the port's number. Call it on the loop."""
    metrics = make_wsgi_app(registry)
    probes = {"/livez": health.is_live, "/readyz": health.is_ready}

    def application(request: dict[str, Any], respond: Callable[..., Any]) -> Any:
        path = request["PATH_INFO"].rstrip("/")
        if path in ("/metrics", ""):
            headers = ("HTTP_HOST", "HTTP_ORIGIN", "HTTP_SEC_FETCH_SITE")
            if refusal := settings.origins.check(*(request.get(name, "") for name in headers)):
                respond("403 Forbidden", [("Content-Type", "text/plain; charset=utf-8")])
                return [f"{refusal.cause}\n".encode()]
            return metrics(request, respond)
        status = "404 Not Found"
        if path in probes:
            passes = probes[path]() and heartbeat.is_beating()
            status = "200 OK" if passes else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    listener = listen(settings.host, settings.metrics_port, "--metrics-port")
    with _Server(listener) as server, closing(Heartbeat()) as heartbeat:
        server.set_app(application)
        threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
