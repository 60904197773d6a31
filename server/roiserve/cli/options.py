"""Options that several commands share."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from roiserve.settings import RUNTIME_PANEL
from roiserve_common.bands import parse_bands, parse_range
from roiserve_common.terminal import discard_output, printable

if TYPE_CHECKING:
    from roiserve.core.images import DecodeOptions

OUTPUT, SERVER, _IMAGES = "Output", "With a server", "The images"


def _credentials_file(variable: str, help: str) -> Any:
    return Option(metavar="FILE", envvar=variable, help=help, rich_help_panel=SERVER)


def draw_option(help: str) -> Any:
    """`--draw DIR`, for a command that saves its worst images."""
    return Option(metavar="DIR", file_okay=False, help=help, rich_help_panel=OUTPUT)


DeviceOption = Annotated[
    str,
    Option(
        metavar="NAME",
        envvar="ROISERVE_DEVICE",
        help="cpu, cuda or cuda:N.",
        rich_help_panel=RUNTIME_PANEL,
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
BandsOption = Annotated[
    str | None,
    Option(
        "--bands",
        metavar="R,G,B",
        help="The bands to show, from 1, or one for grey.",
        rich_help_panel=_IMAGES,
    ),
]
RangeOption = Annotated[
    str | None,
    Option(
        "--range",
        metavar="LOW,HIGH",
        help="The sample values of black and white.",
        rich_help_panel=_IMAGES,
    ),
]
JsonOption = Annotated[
    bool, Option("--json", help="Print JSON instead of a table.", rich_help_panel=OUTPUT)
]
TokenOption = Annotated[
    Path | None, _credentials_file("ROISERVE_TOKEN_FILE", "Send the first token in this file.")
]
CaOption = Annotated[
    Path | None, _credentials_file("ROISERVE_CA_FILE", "Use TLS, and trust these certificates.")
]
CertOption = Annotated[
    Path | None,
    _credentials_file("ROISERVE_CERT_FILE", "This client's certificate, for mutual TLS."),
]
KeyOption = Annotated[
    Path | None, _credentials_file("ROISERVE_KEY_FILE", "That certificate's key.")
]


def decode_options(bands: str | None, sample_range: str | None) -> "DecodeOptions":
    """What --bands and --range ask for."""
    from roiserve.core.images import DecodeOptions  # NumPy is slow to import

    try:
        return DecodeOptions(
            bands=() if bands is None else parse_bands(bands),
            range=None if sample_range is None else parse_range(sample_range),
        )
    except ValueError as error:
        raise BadParameter(f"--{error}") from None


def print_lines(*lines: str) -> None:
    """Prints part of a command's report. If its reader has left, the command's work goes on."""
    try:
        print(*map(printable, lines), sep="\n", flush=True)
    except BrokenPipeError:
        discard_output()


def announce_folder(folder: Path, *flags: str) -> None:
    """Says that a model folder has been written, and how to serve it."""
    command = shlex.join(["roiserve", "serve", str(folder.absolute()), *flags])
    print_lines(f"Wrote {folder}. To serve it: {command}")
