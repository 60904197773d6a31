"""What the two clients share: a channel, its credentials, and the calls on it."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import grpc

from roiserve_client._channel_pool import ChannelPool
from roiserve_client._requests import Query
from roiserve_client._retries import Retries
from roiserve_common.credentials import TOKEN, File, read_authorities, read_identity
from roiserve_common.errors import invalid
from roiserve_common.protocol import DEFAULT_SERVER

_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.max_receive_message_length", -1),
    # A name with several addresses is a set of replicas, and the set may change.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 5000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A stream has no deadline, so only pings can tell that its server has vanished.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_OWN_CONNECTION = (("grpc.use_local_subchannel_pool", 1),)


class _Default(int):
    """A default that can be told from the same number when a caller passes it."""


_RETRY_SECONDS = _Default(3)
RESTART_SECONDS = 300  # for a server that has gone, and may be loading its models again


class Connection:
    """The settings and channels that the blocking and the asyncio client both have."""

    _library: Any

    def __init__(
        self,
        target: str = DEFAULT_SERVER,
        *,
        timeout: float = 300,
        retry_for: float = _RETRY_SECONDS,
        token: str | None = None,
        ca_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        server_name: str | None = None,
    ) -> None:
        """Connects at the first call.

        Args:
            target: "host:port". With "grpcs://" before it, or any of the files below, it uses TLS.
                Calls take turns among a name's addresses, or those of "ipv4:a:port,b:port".
            timeout: The deadline, in seconds, of each call that gives none. Streams have none.
            retry_for: For how many seconds to try again, with backoff, after `UNAVAILABLE`.
                Unless it is given, a stream that has had an answer tries for five minutes.
            token: A bearer token that the server accepts.
            ca_file: PEM certificates to trust in place of the public authorities.
            cert_file: This client's PEM certificate, for mutual TLS.
            key_file: Its PEM key.
            server_name: The name in the server's certificate. By default, the target's first host.
        """
        if target.lower().startswith(("http://", "https://")):
            raise invalid(
                f"{target} is a web address, but this client speaks gRPC. Give the host and the "
                f"gRPC port, such as localhost:50051, with grpcs:// before them for TLS."
            )
        if token is not None and not TOKEN.fullmatch(token):
            raise invalid("a token must be printable ASCII with no spaces")
        if (cert_file is None) != (key_file is None):
            raise invalid("a client certificate needs both its file and its key's")
        self._target, self._timeout, self._retry_for = target, timeout, retry_for
        self._stream_retry_for = RESTART_SECONDS if isinstance(retry_for, _Default) else retry_for
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._arguments = {
            "target": target,
            "timeout": timeout,
            "retry_for": retry_for,
            "token": token,
            "ca_file": ca_file,
            "cert_file": cert_file,
            "key_file": key_file,
            "server_name": server_name,
        }
        address, options = target.removeprefix("grpcs://"), list(_OPTIONS)
        if re.fullmatch(r"(ipv4:)?((localhost|127(\.\d+){3}|\[::1\])(:\d+)?,?)+", address):
            options.append(("grpc.enable_http_proxy", 0))  # gRPC would use `https_proxy` even here
        if address != target or ca_file or cert_file or server_name:
            if name := server_name or _first_of_list(address):
                options.append(("grpc.ssl_target_name_override", name))
            trusted = read_authorities(ca_file) if ca_file else None
            identity = read_identity(key_file, cert_file) if key_file and cert_file else ()
            credentials = grpc.ssl_channel_credentials(trusted, *identity)
            open_channel = partial(self._library.secure_channel, address, credentials)
        else:
            open_channel = partial(self._library.insecure_channel, address)
        apart = [*options, *_OWN_CONNECTION]
        self._pool = ChannelPool(lambda is_apart: open_channel(apart if is_apart else options))

    def _retries(self, timeout: float | None) -> Retries:
        return Retries(self._target, self._timeout if timeout is None else timeout, self._retry_for)

    def _metadata_for(self, query: Query | None) -> tuple[tuple[str, str], ...]:
        return (*self._metadata, *self._pool.headers, *(query.headers.items() if query else ()))

    def __getstate__(self) -> dict[str, Any]:
        """A channel cannot be pickled, so a copy in another process opens one of its own."""
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Connection.__init__(self, **arguments)


def _first_of_list(address: str) -> str | None:
    """The first address of "ipv4:a:port,b:port". gRPC would check a certificate for all of it."""
    match = re.match(r"ipv[46]:([^,]+),", address)
    return match[1] if match else None
