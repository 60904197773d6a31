"""The metrics port: Prometheus's metrics, and the probes.

It has threads of its own, so it answers while the models load, and needs neither TLS nor a token.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app

from roiserve.api.ports import listen
from roiserve.core.health import Health
from roiserve.system.heartbeat import Heartbeat


class _QuietHandler(WSGIRequestHandler):
    timeout = 30  # so that a silent caller does not keep its thread

    def log_message(self, *_: Any, **__: Any) -> None:
        """Probes are too frequent to log."""


class _Server(ThreadingMixIn, WSGIServer):
    """A WSGI server on a socket that is listening already."""

    daemon_threads = True

    def __init__(self, listener: socket.socket) -> None:
        self.server_name, self.server_port = listener.getsockname()[:2]
        super().__init__((self.server_name, self.server_port), _QuietHandler, False)
        self.socket.close()
        self.socket = listener
        self.setup_environ()

    def handle_error(self, *_: Any) -> None:
        """A caller who leaves or falls silent is no fault of the server's."""


@contextmanager
def metrics_port(
    registry: CollectorRegistry, health: Health, host: str, port: int
) -> Iterator[int]:
    """Serves /metrics, /livez and /readyz, and yields the port's number. Call it on the loop."""
    metrics = make_wsgi_app(registry)
    probes = {"/livez": health.is_live, "/readyz": health.is_ready}

    def application(request: dict[str, Any], respond: Callable[..., Any]) -> Any:
        path = request["PATH_INFO"].rstrip("/")
        if path in ("/metrics", ""):
            return metrics(request, respond)
        status = "404 Not Found"
        if path in probes:
            passes = probes[path]() and heartbeat.is_beating()
            status = "200 OK" if passes else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    with _Server(listen(host, port, "--metrics-port")) as server, closing(Heartbeat()) as heartbeat:
        server.set_app(application)
        threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
