"""What the kernel knows of this process's TCP connections, whichever library owns them."""

import os
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

Peer = tuple[str, int]
"""The address and port of a connection's other end."""
_BYTES_RECEIVED = struct.Struct("=128xQ")  # tcpi_bytes_received, in Linux's struct tcp_info


def find_connections(skip: Collection[int] = ()) -> dict[Peer, int]:
    """The file descriptor of each TCP connection, other than those in `skip`."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208 - these are numbers
        if descriptor not in skip:
            with suppress(OSError), _borrowed(descriptor) as connection:
                found[_peer(connection)] = descriptor
    return found


def bytes_received(descriptor: int, peer: Peer) -> int | None:
    """All that has come on a connection. None if it has closed, or the kernel does not count."""
    with suppress(OSError, struct.error), _borrowed(descriptor) as connection:
        if _peer(connection) == peer:  # or the descriptor has been reused
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            count: int = _BYTES_RECEIVED.unpack(info)[0]
            return count or None
    return None


def _peer(connection: socket.socket) -> Peer:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        raise OSError("not an IP socket")
    host, port, *_ = connection.getpeername()
    return host.removeprefix("::ffff:"), port  # an IPv4 caller of a dual-stack port has the prefix


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()
