"""`roiserve models`"""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from roiserve_client import Model
from roiserve_client.cli.options import connect_from_args
from roiserve_client.results import find_model
from roiserve_common.terminal import printable

EXAMPLES = ("models", "models --model rfcn-voc --json")
_LABELS_TO_SHOW = 3


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("Output").add_argument
    add("--json", action="store_true", help="Print JSON instead of a table.")


def run(args: Namespace) -> int:
    """List a running server's models, or one of them with all its classes."""
    with connect_from_args(args) as client:
        models = client.list_models()
    if args.model:
        models = [find_model(args.model, models)]
    if args.json:
        print(json.dumps(list(map(asdict, models)), indent=2))
    else:
        _print_table(models, every_label=bool(args.model))
    return 0


def _print_table(models: list[Model], every_label: bool) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = ("name", "family", "input", "plan", "version", "classes")
    table = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
    for model in models:
        labels = model.labels
        if not every_label and len(labels) > _LABELS_TO_SHOW:
            labels = [*labels[:_LABELS_TO_SHOW], "..."]
        size = f"{model.input_width}x{model.input_height}"
        classes = f"{len(model.labels)}: {', '.join(labels)}"
        family = " + ".join([model.family, *model.extra_outputs])
        plan = f"tuned, {model.plan}" if model.is_tuned else model.plan
        cells = (model.name, family, size, plan, model.version[:12], classes)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    width = None if sys.stdout.isatty() else 10_000  # a pipe gets whole rows
    console = Console(width=width)
    with console.capture() as rendered:  # Rich would end a closed pipe with a status of its own
        console.print(table)
    print(rendered.get(), end="")
