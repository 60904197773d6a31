"""TLS files and bearer tokens, which every port shares."""

import hashlib
import hmac
from pathlib import Path
from typing import NamedTuple

from roiserve.core.errors import Code, RoiserveError
from roiserve.core.results import Failure
from roiserve_common.credentials import read_authorities, read_identity, read_tokens

UNAUTHENTICATED_FAILURE = Failure(
    Code.UNAUTHENTICATED,
    "this server needs one of its tokens, sent as `authorization: Bearer TOKEN`",
    "unauthenticated",
)


class Tls(NamedTuple):
    """The server's PEM files."""

    certificate: Path
    key: Path
    client_ca: Path | None
    """If given, every caller must show a certificate that it signed."""


def load_tls(certificate: Path | None, key: Path | None, client_ca: Path | None) -> Tls | None:
    """The files, or None if there are none. Raises if they cannot be used."""
    if not (certificate or key or client_ca):
        return None
    if not (certificate and key):
        raise RoiserveError("TLS needs both --tls-cert and --tls-key")
    if client_ca:
        read_authorities(client_ca)
    read_identity(key, certificate)
    return Tls(certificate, key, client_ca)


class Tokens:
    """The bearer tokens in a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.reload()

    def reload(self) -> None:
        """Reads the file again. If it cannot be used, this raises and the old tokens stay."""
        self.digests = [_digest(token) for token in read_tokens(self._path)]

    def accepts(self, authorization: str) -> bool:
        """Whether a header holds one of the tokens. The time taken tells nothing of them."""
        scheme, _, token = authorization.partition(" ")
        digest = _digest(token.strip())
        matches = [hmac.compare_digest(digest, known) for known in self.digests]
        return any(matches) and scheme.lower() == "bearer"


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
