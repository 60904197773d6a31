"""The `roiserve` command."""

import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import roiserve
from roiserve.cli.compare import compare
from roiserve.cli.evaluate import evaluate
from roiserve.cli.export import export
from roiserve.cli.import_model import import_model, print_recorder
from roiserve.cli.process_setup import tune_process
from roiserve.cli.serve import serve
from roiserve.cli.train import train
from roiserve.cli.tune import tune
from roiserve.core.errors import RoiserveError
from roiserve.system.logs import set_up_logging
from roiserve.system.resources import limit_threads
from roiserve_client.cli import COMMANDS, exit_on_errors, run_command
from roiserve_client.local import LocalClient


class _Command(TyperCommand):
    """A command whose help groups its options by `rich_help_panel`, which only Rich's help does."""

    def format_options(self, context: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for parameter in self.params:
            default = "Arguments" if parameter.param_type_name == "argument" else "Options"
            title = getattr(parameter, "rich_help_panel", None) or default
            groups[title].append(parameter.get_help_record(context))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def _examples(*commands: str) -> str:
    lines = (f"  roiserve {command}".rstrip() for command in commands)
    return "\n".join(["\b", "Examples:", *lines])  # \b keeps Typer from joining the lines


app = typer.Typer(
    help="Serve object detectors: R-FCN, Faster, Mask and Cascade R-CNN, YOLOv3 and DPM.",
    epilog=_examples("serve --http-port 8051", "detect photo.jpg --draw out/"),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich is slow to import
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_set: bool) -> None:
    if is_set:
        print("roiserve", version("roiserve"))
        raise typer.Exit


@app.callback()
def _global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _add_command(name: str, run: Callable[..., None], *examples: str) -> None:
    summary = str(run.__doc__).partition("\n")[0]
    epilog = _examples(*(f"{name} {example}" for example in examples))
    app.command(name, cls=_Command, short_help=summary, epilog=epilog)(run)


def _run_client_command(context: typer.Context) -> None:
    """`detect`, `batch` and others are the client's, which parses their arguments itself."""
    with exit_on_errors():  # here too, or Typer would take a closed pipe for a failure
        raise typer.Exit(run_command("roiserve", context.info_name or "", context.args, _load))


def _load(model: str) -> LocalClient:
    """Loads the model of `--local`."""
    tune_process()
    device, precision = (os.environ.get(f"ROISERVE_{name}") for name in ("DEVICE", "PRECISION"))
    return roiserve.load(model, device or "auto", precision or "auto")


_add_command("serve", serve, "", "my-model --http-port 8051", "--model-dir models/ --watch")
for name, command in COMMANDS.items():
    app.command(
        name,
        short_help=command.run.__doc__,
        add_help_option=False,
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    )(_run_client_command)
_add_command(
    "import",
    import_model,
    "model.pth --out my-model --labels labels.txt",
    "model_final.pth config.yaml --out my-model --calibrate photos/",
)
_add_command(
    "compare",
    compare,
    "results.json my-model photos/ --annotations val.json",
    "localhost:50051/cars new-model photos/ --draw worst/",
)
_add_command("tune", tune, "my-model photos/ --out fast-model")
_add_command("recorder", print_recorder, "> recorder.py")
_add_command("export", export, "my-model --out my-onnx")
_add_command("train", train, "labelled/ --out my-model", "aerial/ --out cars --tile 576")
_add_command("eval", evaluate, "my-model labelled/ --draw worst/")


def _drop_service_links() -> None:
    """Kubernetes sets ROISERVE_PORT to a URL if a Service is named roiserve. It is not for us."""
    for name, value in list(os.environ.items()):
        if name.startswith("ROISERVE_") and value.startswith("tcp://"):
            del os.environ[name]


def main() -> None:
    limit_threads()
    set_up_logging()
    _drop_service_links()
    # As an exception, so that partial files are removed and child processes ended.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with exit_on_errors(RoiserveError):
        app(prog_name="roiserve")
