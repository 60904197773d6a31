"""Keeps the ports' connections below the limit on open files, and closes those that are silent."""

import resource
import socket
import threading
from contextlib import suppress

TICK_SECONDS = 1.0
"""Waits are counted in ticks, so that a pause of the server is no fault of a caller's."""
FIRST_REQUEST_TICKS = 20
MAX_METRICS_CONNECTIONS = 64
_MAX_CONNECTIONS = 8192
_SPARE_FILES = 256  # for the models, the devices and the libraries


def raise_file_limit() -> None:
    """Raises the soft limit, as far as the ports could use it. Child processes inherit that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * _MAX_CONNECTIONS)), hard))


def max_connections() -> int:
    """The most for each of the gRPC and HTTP ports, so that neither can take the other's files."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    for_callers = max(files - _SPARE_FILES - MAX_METRICS_CONNECTIONS, files // 4)
    return min(for_callers // 2, _MAX_CONNECTIONS)


class IdleConnections:
    """The idle timeouts of one port's connections that wait for their callers. Thread-safe.

    It only shuts a socket down. The socket's owner then sees that the caller has gone, in whatever
    state it is, and closes it.
    """

    def __init__(self) -> None:
        self._deadlines: dict[socket.socket, int] = {}  # the longest wait comes first
        self._ticks = 0
        self._lock = threading.Lock()

    def add(self, connection: socket.socket, ticks: int) -> None:
        """Starts a connection's wait afresh. It is closed unless that ends within `ticks`."""
        with self._lock:
            self._deadlines.pop(connection, None)
            self._deadlines[connection] = self._ticks + ticks

    def discard(self, connection: socket.socket) -> None:
        with self._lock:
            self._deadlines.pop(connection, None)

    def tick(self) -> None:
        with self._lock:
            self._ticks += 1
            for overdue in [idle for idle, tick in self._deadlines.items() if tick < self._ticks]:
                self._shut_down(overdue)

    def evict_oldest(self) -> bool:
        """Closes the connection that has waited longest. Returns False if none is waiting."""
        with self._lock:
            if not self._deadlines:
                return False
            self._shut_down(next(iter(self._deadlines)))
            return True

    def _shut_down(self, connection: socket.socket) -> None:
        del self._deadlines[connection]
        with suppress(OSError):  # it has closed already
            connection.shutdown(socket.SHUT_RDWR)
