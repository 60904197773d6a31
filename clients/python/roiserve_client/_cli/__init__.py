"""The commands that need only a running server. `roiserve` has them too."""

import io
import logging
import sys

import typer

from roiserve_client._cli.bench import bench
from roiserve_client._cli.detect import detect
from roiserve_client._errors import Error


def client_commands(help: str) -> typer.Typer:
    app = typer.Typer(
        help=help, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    app.command()(detect)
    app.command()(bench)
    return app


def run(app: typer.Typer, *explained: type[Exception]) -> None:
    """`explained` are further errors whose message is enough, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    explained += (Error, OSError)
    try:
        app()
    except explained as error:
        logging.getLogger(__name__).error("error: %s", error)
        sys.exit(1)


def main() -> None:
    run(client_commands("Calls a roiserve server."))
