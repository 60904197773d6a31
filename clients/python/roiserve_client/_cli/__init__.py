"""The commands that need only a running server. `roiserve` has them too."""

import io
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


def run(app: typer.Typer) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")


def main() -> None:
    run(client_commands("Calls a roiserve server."))
