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

from roiserve_client import Error, Result
from roiserve_client._cli.options import (
    DEFAULT_SERVER,
    CaOption,
    CertOption,
    JsonOption,
    KeyOption,
    ModelOption,
    ServerOption,
    TokenOption,
    connect,
)
from roiserve_client._folders import find_photos
from roiserve_client._progress import with_progress

_PAINTERS = 4


def detect(
    paths: Annotated[list[Path], Argument(metavar="FILE_OR_FOLDER...", help="Images to send.")],
    server: ServerOption = DEFAULT_SERVER,
    model: ModelOption = None,
    min_score: Annotated[
        float | None, Option(help="Leave out boxes that score less. By default, 0.5.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(help="Look for this class alone. May be repeated.")
    ] = None,
    as_json: JsonOption = False,
    coco: Annotated[Path | None, Option(metavar="FILE", help="Write COCO results here.")] = None,
    annotations: Annotated[
        Path | None, Option(metavar="FILE", help="A COCO file, whose ids --coco will use.")
    ] = None,
    draw: Annotated[
        Path | None,
        Option(metavar="DIR", file_okay=False, help="Save the images here, with their boxes."),
    ] = None,
    token_file: TokenOption = None,
    ca_file: CaOption = None,
    cert_file: CertOption = None,
    key_file: KeyOption = None,
) -> None:
    """Find the objects in images, through a running server."""
    from roiserve_client._cli import drawing

    photos = find_photos(paths, skip=draw)
    pictures = drawing.drawing_paths(photos, draw) if draw else []
    with connect(server, token_file, ca_file, cert_file, key_file) as client:
        if draw:
            draw.mkdir(parents=True, exist_ok=True)
        outcomes = client.detect_folder(
            photos, model, min_score, labels=label, coco=coco, annotations=annotations
        )
    (_print_json if as_json else _print_table)(outcomes)

    failures = {photo: str(one) for photo, one in outcomes.items() if isinstance(one, Error)}

    def draw_one(photo: Path, picture: Path) -> None:
        try:
            if isinstance(result := outcomes[photo], Result):
                drawing.draw(photo, result.detections, picture)
        except Exception as error:  # Pillow raises many types
            failures[photo] = f"cannot draw it: {error}"

    if draw:
        with ThreadPoolExecutor(_PAINTERS) as painters:
            list(with_progress(painters.map(draw_one, photos, pictures), len(photos), "Drawing"))
        if len(failures) < len(photos):
            drawn = pictures[0] if len(photos) == 1 else f"the pictures in {draw}"
            print(f"Drew {drawn}", file=sys.stderr)
    for photo, cause in sorted(failures.items()):
        print(f"error: {photo}: {cause}", file=sys.stderr)
    if failures:
        raise Exit(1)


def _print_json(outcomes: dict[Path, Result | Error]) -> None:
    def fields(outcome: Result | Error) -> dict[str, object]:
        if isinstance(outcome, Error):
            return {"error": str(outcome), "code": outcome.code.name}
        return asdict(outcome)

    print(
        json.dumps(
            [{"file": str(photo), **fields(one)} for photo, one in outcomes.items()], indent=2
        )
    )


def _print_table(outcomes: dict[Path, Result | Error]) -> None:
    numbers = (Column(name, justify="right") for name in ("score", "x1", "y1", "x2", "y2"))
    table = Table(Column("file", overflow="fold"), "label", *numbers, box=None, pad_edge=False)
    for photo, outcome in outcomes.items():
        if isinstance(outcome, Error):
            continue
        for one in outcome.detections:
            edges = (f"{edge:.0f}" for edge in one.box)
            table.add_row(Text(str(photo)), Text(one.label), f"{one.score:.2f}", *edges)
        if not outcome.detections:
            table.add_row(Text(str(photo)), "(nothing)")
    if table.rows:
        width = None if sys.stdout.isatty() else 10_000  # a pipe gets whole rows
        Console(width=width).print(table)
