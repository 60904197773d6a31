"""`roiserve detect`"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Exit, Option

from roiserve.cli.options import DEFAULT_SERVER, JsonOption, ModelOption, ServerOption
from roiserve.cli.photos import find_photos
from roiserve.errors import RoiserveError
from roiserve.progress import with_progress
from roiserve_client import Client, Error, Result

_CONCURRENT_CALLS = 16


def detect(
    paths: Annotated[list[Path], Argument(metavar="FILE_OR_FOLDER...", help="Images to send.")],
    server: ServerOption = DEFAULT_SERVER,
    model: ModelOption = None,
    min_score: Annotated[
        float | None, Option(help="Leave out boxes that score less. By default, 0.5.")
    ] = None,
    as_json: JsonOption = False,
    draw: Annotated[
        Path | None,
        Option(metavar="DIR", file_okay=False, help="Save the images here, with their boxes."),
    ] = None,
) -> None:
    """Find the objects in images, through a running server."""
    from roiserve.cli import drawing

    photos = find_photos(paths, skip=draw)
    pictures = drawing.drawing_paths(photos, draw) if draw else []
    failures: dict[int, str] = {}

    def detect_one(index: int) -> Result | Error:
        try:
            result = client.detect(photos[index], model, min_score)
            if pictures:
                drawing.draw(photos[index], result.detections, pictures[index])
        except Error as error:
            failures[index] = str(error)
            return error
        except (OSError, RoiserveError) as error:  # the boxes are still worth printing
            failures[index] = f"cannot draw it: {error}"
        return result

    with Client(server) as client, ThreadPoolExecutor(_CONCURRENT_CALLS) as callers:
        client.list_models()  # one message if there is no server, not one a photo
        if draw:
            draw.mkdir(parents=True, exist_ok=True)
        calls = callers.map(detect_one, range(len(photos)))
        outcomes = list(zip(photos, with_progress(calls, len(photos), "Detecting"), strict=True))

    (_print_json if as_json else _print_table)(outcomes)
    if draw and len(failures) < len(photos):
        print(
            f"Drew {pictures[0] if len(photos) == 1 else f'the pictures in {draw}'}",
            file=sys.stderr,
        )
    for index, cause in sorted(failures.items()):
        print(f"error: {photos[index]}: {cause}", file=sys.stderr)
    if failures:
        raise Exit(1)


def _print_json(outcomes: list[tuple[Path, Result | Error]]) -> None:
    def fields(outcome: Result | Error) -> dict[str, object]:
        if isinstance(outcome, Error):
            return {"error": str(outcome), "code": outcome.code.name}
        return asdict(outcome)

    print(json.dumps([{"file": str(photo), **fields(one)} for photo, one in outcomes], indent=2))


def _print_table(outcomes: list[tuple[Path, Result | Error]]) -> None:
    numbers = (Column(name, justify="right") for name in ("score", "x1", "y1", "x2", "y2"))
    table = Table(Column("file", overflow="fold"), "label", *numbers, box=None, pad_edge=False)
    for photo, outcome in outcomes:
        if isinstance(outcome, Error):
            continue
        for one in outcome.detections:
            edges = (f"{edge:.0f}" for edge in one.box)
            table.add_row(Text(str(photo)), Text(one.label), f"{one.score:.2f}", *edges)
        if not outcome.detections:
            table.add_row(Text(str(photo)), "(nothing)")
    if table.rows:
        Console(width=None if sys.stdout.isatty() else 10_000).print(
            table
        )  # a pipe gets whole rows
