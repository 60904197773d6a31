"""The ports' settings, and their listening sockets."""

import socket
from dataclasses import dataclass, field

from roiserve.api.origins import OriginPolicy
from roiserve.api.security import Tls, Tokens
from roiserve.core.errors import RoiserveError

_WILDCARDS = ("0.0.0.0", "::")
_BACKLOG = 2048


@dataclass(frozen=True)
class PortSettings:
    """The settings of the ports. A port of 0 means any free one."""

    host: str = "127.0.0.1"
    port: int = 0
    metrics_port: int = 0
    http_port: int | None = None
    """None means that there is no HTTP API."""
    tls: Tls | None = None
    tokens: Tokens | None = None
    origins: OriginPolicy = field(default_factory=OriginPolicy)
    max_connection_age_seconds: float = 0
    """A gRPC connection this old takes no new calls, and its caller makes another. 0 is never."""
    uses_reuseport: bool = False
    """Whether several front ends listen on the same ports, which their scheduler has reserved."""


def resolve_host(host: str) -> str:
    """One address for a name. Given several, gRPC is content to bind those that are not in use."""
    try:
        entries = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise RoiserveError(f"cannot listen on {host}: {error}. Check --host.") from None
    _, _, _, _, (address, *_) = min(entries, key=lambda entry: entry[0])  # IPv4 sorts first
    return str(address)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str, uses_reuseport: bool = False) -> socket.socket:
    """A listening socket. `flag` is the one that chose the port, for the error."""
    family, address = _bind_address(host)
    try:
        return socket.create_server(
            (address, port),
            family=family,
            backlog=_BACKLOG,
            reuse_port=uses_reuseport,
            dualstack_ipv6=address == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError:
        raise listen_error(host, port, flag) from None


def reserve(host: str, port: int, flag: str) -> socket.socket:
    """Holds a free port for the front ends to share, and takes no connections itself.

    Any process of this user could join a shared port. Another server does not, since it first tries
    the port without sharing, as this does.
    """
    with listen(host, port, flag) as unshared:
        port = unshared.getsockname()[1]
    family, address = _bind_address(host)
    reservation = socket.socket(family)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    reservation.setsockopt(
        socket.SOL_SOCKET, socket.SO_REUSEADDR, True
    )  # old connections may linger
    try:
        reservation.bind((address, port))
    except OSError:
        reservation.close()
        raise listen_error(host, port, flag) from None
    reservation.setsockopt(
        socket.SOL_SOCKET, socket.SO_REUSEADDR, False
    )  # or others could bind it too
    return reservation


def _bind_address(host: str) -> tuple[socket.AddressFamily, str]:
    """As in gRPC, either family's name for every address means those of both."""
    if host in _WILDCARDS and socket.has_dualstack_ipv6():
        return socket.AF_INET6, "::"
    return socket.AF_INET6 if ":" in host else socket.AF_INET, host


def listen_error(host: str, port: int, flag: str) -> RoiserveError:
    address = host_and_port(host, port)
    return RoiserveError(
        f"cannot listen on {address}. If a server has it already, stop that or pass another {flag}."
    )
