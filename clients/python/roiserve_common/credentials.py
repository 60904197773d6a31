"""Reading tokens and PEM files, for clients and servers alike."""

import os
import re
import ssl
from pathlib import Path
from typing import Union

from roiserve_common.errors import invalid

File = Union[str, os.PathLike[str]]
TOKEN = re.compile(r"[!-~]+")


def read_authorities(file: File) -> bytes:
    data = _read(file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except ssl.SSLError:
        raise invalid(f"{file} holds no PEM certificate") from None
    return data


def read_identity(key: File, certificate: File) -> tuple[bytes, bytes]:
    """Checked here, since gRPC would name no cause, or abort the process."""
    pair = _read(key), _read(certificate)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise invalid(
            f"{certificate} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from None
    return pair


def read_tokens(path: Path) -> list[str]:
    """One a line, but for blank lines and those that start with #."""
    lines = map(str.strip, _read(path).decode("utf-8-sig", "replace").splitlines())
    tokens = {number: line for number, line in enumerate(lines, 1) if line and line[0] != "#"}
    for number, token in tokens.items():
        if not TOKEN.fullmatch(token):
            raise invalid(f"{path}, line {number}: a token must be printable ASCII with no spaces")
    if not tokens:
        raise invalid(f"{path} holds no token")
    return list(tokens.values())


def _read(file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise invalid(f"cannot read {file}: {error.strerror}") from None
