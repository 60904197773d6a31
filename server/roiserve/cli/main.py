"""The `roiserve` command."""

import io
import logging
import sys

import typer

from roiserve.cli.bench import bench
from roiserve.cli.detect import detect
from roiserve.cli.evaluate import evaluate
from roiserve.cli.export import export
from roiserve.cli.importing import import_model
from roiserve.cli.serve import serve
from roiserve.cli.train import train
from roiserve.errors import RoiserveError
from roiserve_client import Error

app = typer.Typer(
    help="Two-stage object detectors behind gRPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(detect)
app.command()(bench)
app.command("import")(import_model)
app.command()(export)
app.command()(train)
app.command("eval")(evaluate)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("roiserve").setLevel(logging.INFO)
    try:
        app()
    except (RoiserveError, Error, OSError) as error:
        sys.exit(f"error: {error}")
