"""What the commands that call a server share."""

from __future__ import annotations

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from roiserve_client import Client
from roiserve_common.credentials import read_tokens
from roiserve_common.protocol import DEFAULT_SERVER


def add_shared_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("The server").add_argument
    add("--model", metavar="NAME", help="One of its models. Needed if it has no default.")
    for name, kind, default, help in (
        (
            "server",
            str,
            DEFAULT_SERVER,
            f"By default {DEFAULT_SERVER}. Put grpcs:// first for TLS.",
        ),
        ("token-file", Path, None, "Send the first token in this file."),
        ("ca-file", Path, None, "Use TLS, and trust these certificates."),
        ("cert-file", Path, None, "This client's certificate, for mutual TLS."),
        ("key-file", Path, None, "That certificate's key."),
    ):
        variable = f"ROISERVE_{name.upper().replace('-', '_')}"
        add(
            f"--{name}",
            metavar="FILE" if kind is Path else "HOST:PORT",
            type=kind,
            default=os.environ.get(variable) or default,
            help=f"{help} [{variable}]",
        )


def number_between(
    kind: Callable[[str], float], least: float, most: float
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) <= most:
            raise ArgumentTypeError(f"must be from {least:g} to {most:g}, not {text}")
        return kind(text)

    return number


def argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    """An argument's type that shows its parser's own `ValueError`, which argparse would hide."""

    def value(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return value


def connect_from_args(args: Namespace) -> Client:
    """A client of the server that the shared options name."""
    return connect(args.server, args.token_file, args.ca_file, args.cert_file, args.key_file)


def connect(
    server: str, token_file: Path | None, ca: Path | None, cert: Path | None, key: Path | None
) -> Client:
    token = read_tokens(token_file)[0] if token_file else None
    return Client(server, token=token, ca_file=ca, cert_file=cert, key_file=key)
