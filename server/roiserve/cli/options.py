"""Options that several commands share."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from roiserve.settings import COMPUTING
from roiserve_client.embedding import discard_output, printable

OUTPUT, SERVER = "Output", "With a server"


def _file_for_server(variable: str, help: str) -> Any:
    return Option(envvar=variable, help=f"{help} [{variable}]", rich_help_panel=SERVER)


DeviceOption = Annotated[
    str,
    Option(
        metavar="NAME",
        envvar="ROISERVE_DEVICE",
        help="cpu, cuda or cuda:N.",
        rich_help_panel=COMPUTING,
    ),
]
OutOption = Annotated[
    Path,
    Option(
        metavar="DIR", file_okay=False, help="The model folder to write.", rich_help_panel=OUTPUT
    ),
]
DataArgument = Annotated[
    Path, Argument(metavar="DATA", help="Photos, labelled as Pascal VOC, COCO, YOLO or labelme.")
]
JsonOption = Annotated[
    bool, Option("--json", help="Print JSON instead of a table.", rich_help_panel=OUTPUT)
]
TokenOption = Annotated[
    Path | None, _file_for_server("ROISERVE_TOKEN_FILE", "Send the first token in this file.")
]
CaOption = Annotated[
    Path | None, _file_for_server("ROISERVE_CA_FILE", "Use TLS, and trust these certificates.")
]
CertOption = Annotated[
    Path | None,
    _file_for_server("ROISERVE_CERT_FILE", "This client's certificate, for mutual TLS."),
]
KeyOption = Annotated[Path | None, _file_for_server("ROISERVE_KEY_FILE", "That certificate's key.")]


def tell(*lines: str) -> None:
    """Prints part of a command's report. If its reader has left, the command's work goes on."""
    try:
        print(*map(printable, lines), sep="\n", flush=True)
    except BrokenPipeError:
        discard_output()


def announce_folder(folder: Path, *flags: str) -> None:
    """Says that a model folder has been written, and how to serve it."""
    command = shlex.join(["roiserve", "serve", str(folder.absolute()), *flags])
    tell(f"Wrote {folder}. To serve it: {command}")
