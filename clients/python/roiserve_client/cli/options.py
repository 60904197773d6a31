"""What the commands that call a server share."""

from __future__ import annotations

import os
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from roiserve_client import Client
from roiserve_client._blocking_client import BlockingClient
from roiserve_common.bands import parse_bands, parse_range
from roiserve_common.credentials import read_tokens
from roiserve_common.errors import invalid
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
            action="store" if kind is Path else _Server,
            default=os.environ.get(variable) or default,
            help=f"{help} [{variable}]",
        )
    parser.set_defaults(servers=[])


def add_request_options(parser: ArgumentParser) -> None:
    """Those that `detect` and `batch` share."""
    add = parser.add_argument_group("What to find").add_argument
    add(
        "--min-score",
        metavar="[LABEL:]S",
        action="append",
        default=[],
        help="Leave out boxes that score less. By default 0.5. Repeat it for each class.",
    )
    add(
        "--max-boxes",
        metavar="N",
        type=number_between(int, 1, 1e9),
        help="Keep only the best in each image.",
    )
    add(
        "--label",
        dest="labels",
        metavar="NAME",
        action="append",
        help="Look only for this class. Repeatable.",
    )
    add("--boxes-only", action="store_true", help="Leave out masks and keypoints.")
    add(
        "--tile",
        metavar="N",
        type=int,
        help="Cut large images into tiles of N pixels, to find small objects. 0 runs them whole.",
    )
    add = parser.add_argument_group("What to read").add_argument
    add(
        "--page", metavar="N", type=number_between(int, 1, 1e9), help="Read only this page, from 1."
    )
    add(
        "--bands",
        metavar="R,G,B",
        type=argument_type(parse_bands),
        help="The bands to show, from 1, or one for grey. By default, the model's.",
    )
    add(
        "--range",
        metavar="LOW,HIGH",
        type=argument_type(parse_range),
        help="The sample values of black and white. By default, the model's.",
    )
    parser.set_defaults(local=None)


def add_local_option(parser: ArgumentParser, load: Callable[[str], BlockingClient]) -> None:
    """Adds --local, where the server's package is installed to load a model."""
    parser.add_argument_group("With no server").add_argument(
        "--local",
        metavar="MODEL",
        help="Run this built-in model or folder here. [ROISERVE_DEVICE, ROISERVE_PRECISION]",
    )
    parser.set_defaults(load=load)


class _Server(Action):
    """Keeps the last as `server`, and all of them as `servers`, which only `batch` uses."""

    def __call__(self, _: object, args: Namespace, address: Any, flag: object = None) -> None:
        args.server, args.servers = address, [*args.servers, address]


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


def connect_to_each(args: Namespace) -> list[Client]:
    """A client of each --server. They try no call again, so that another server can take it."""
    files = args.token_file, args.ca_file, args.cert_file, args.key_file
    return [connect(server, *files, retry_for=0) for server in args.servers or [args.server]]


def load_from_args(args: Namespace) -> BlockingClient:
    """The model of --local."""
    if args.model:
        raise invalid("--local names the model, so leave out --model")
    client: BlockingClient = args.load(args.local)
    return client


def connect(
    server: str,
    token_file: Path | None,
    ca: Path | None,
    cert: Path | None,
    key: Path | None,
    **settings: Any,
) -> Client:
    token = read_tokens(token_file)[0] if token_file else None
    return Client(server, token=token, ca_file=ca, cert_file=cert, key_file=key, **settings)
