"""The `roiserve` command."""

from roiserve.cli.evaluate import evaluate
from roiserve.cli.export import export
from roiserve.cli.importing import import_model
from roiserve.cli.serve import serve
from roiserve.cli.train import train
from roiserve.errors import RoiserveError
from roiserve.logs import set_up_logging
from roiserve.resources import limit_threads
from roiserve_client._cli import client_commands, run

app = client_commands("Two-stage object detectors behind gRPC.")
app.command()(serve)
app.command("import")(import_model)
app.command()(export)
app.command()(train)
app.command("eval")(evaluate)


def main() -> None:
    limit_threads()
    set_up_logging()
    run(app, RoiserveError)
