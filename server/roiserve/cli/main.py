"""The `roiserve` command."""

import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

import roiserve
from roiserve.cli.compare import compare
from roiserve.cli.evaluate import evaluate
from roiserve.cli.export import export
from roiserve.cli.help import Command, Program
from roiserve.cli.import_model import import_model, print_recorder
from roiserve.cli.process_setup import tune_process
from roiserve.cli.serve import serve
from roiserve.cli.train import train
from roiserve.core.errors import RoiserveError
from roiserve.system.logs import set_up_logging
from roiserve.system.resources import limit_threads
from roiserve_client.cli import COMMANDS, exit_on_errors, run_command
from roiserve_client.local import LocalClient


def _leave_to_the_client(context: typer.Context) -> None:
    with exit_on_errors():  # here too, or Typer would take a closed pipe for a failure
        raise typer.Exit(run_command("roiserve", context.info_name or "", context.args, _load))


def _load(model: str) -> LocalClient:
    """Loads the model of `detect --local`."""
    tune_process()
    device, precision = (os.environ.get(f"ROISERVE_{name}") for name in ("DEVICE", "PRECISION"))
    return roiserve.load(model, device or "auto", precision or "auto")


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print("roiserve", version("roiserve"))
        raise typer.Exit


app = typer.Typer(
    cls=Program,
    help="Serve object detectors: R-FCN, Faster, Mask and Cascade R-CNN, YOLOv3 and DPM.",
    epilog="serve --http-port 8051\ndetect photo.jpg --draw out/",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _program(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    pass


def _add(name: str, run: Callable[..., None], group: str, *examples: str) -> None:
    epilog = "\n".join(f"{name} {example}".strip() for example in examples)
    app.command(name, cls=Command, rich_help_panel=group, epilog=epilog)(run)


_SERVING, _MODELS = "Serve and call", "Make and measure models"
_add("serve", serve, _SERVING, "", "my-model --http-port 8051", "--model-dir models/ --watch")
for name, command in COMMANDS.items():
    app.command(
        name,
        help=command.run.__doc__,
        rich_help_panel=_SERVING,
        add_help_option=False,
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    )(_leave_to_the_client)
_add(
    "import",
    import_model,
    _MODELS,
    "model.pth --out my-model --labels labels.txt",
    "model_final.pth config.yaml --out my-model --calibrate photos/",
)
_add(
    "compare",
    compare,
    _MODELS,
    "results.json my-model photos/ --annotations val.json",
    "localhost:50051/cars new-model photos/ --draw worst/",
)
_add("recorder", print_recorder, _MODELS, "> recorder.py")
_add("export", export, _MODELS, "my-model --out my-onnx")
_add("train", train, _MODELS, "labelled/ --out my-model", "aerial/ --out cars --tile 576")
_add("eval", evaluate, _MODELS, "my-model labelled/ --draw worst/")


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
        app()
