"""What the commands that call a server share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from roiserve_client import Client
from roiserve_client._credentials import read_tokens

DEFAULT_SERVER = "localhost:50051"

ServerOption = Annotated[
    str, Option(envvar="ROISERVE_SERVER", help="host:port, or grpcs://host:port for TLS.")
]
ModelOption = Annotated[str | None, Option(help="Which model. By default, the server's first.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
TokenOption = Annotated[
    Path | None, Option(envvar="ROISERVE_TOKEN_FILE", help="Its first token is sent.")
]
CaOption = Annotated[
    Path | None, Option(envvar="ROISERVE_CA_FILE", help="Use TLS, and trust these certificates.")
]
CertOption = Annotated[
    Path | None, Option(envvar="ROISERVE_CERT_FILE", help="This client's, for mutual TLS.")
]
KeyOption = Annotated[
    Path | None, Option(envvar="ROISERVE_KEY_FILE", help="That certificate's key.")
]


def connect(
    server: str, token_file: Path | None, ca: Path | None, cert: Path | None, key: Path | None
) -> Client:
    token = read_tokens(token_file)[0] if token_file else None
    return Client(server, token=token, ca_file=ca, cert_file=cert, key_file=key)
