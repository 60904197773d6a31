"""`roiserve detect`"""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from roiserve_client import Error, Result
from roiserve_client._blocking import BlockingCalls
from roiserve_client._cli.options import connect
from roiserve_client._errors import invalid
from roiserve_client._folders import find_photos
from roiserve_client._progress import with_progress

_PAINTERS = 4


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="FILE_OR_FOLDER", type=Path, nargs="+", help="Images to send.")
    add("--min-score", type=float, help="Leave out boxes that score less. By default, 0.5.")
    add("--label", action="append", help="Look for this class alone. May be repeated.")
    add("--boxes-only", action="store_true", help="Leave out masks and keypoints.")
    add(
        "--tile",
        metavar="N",
        type=int,
        help="Cut large images into tiles of N pixels, to find small objects. 0 runs them whole.",
    )
    add("--draw", metavar="DIR", type=Path, help="Save the images here, with their objects drawn.")
    add("--coco", metavar="FILE", type=Path, help="Write COCO results here.")
    add("--annotations", metavar="FILE", type=Path, help="A COCO file, whose ids --coco will use.")
    parser.set_defaults(local=None)


def add_local_option(parser: ArgumentParser, load: Callable[[str], BlockingCalls]) -> None:
    """Adds --local, where the server's package is installed to load a model."""
    parser.add_argument(
        "--local",
        metavar="MODEL",
        help="Run this built-in model or folder here, with no server. "
        "[ROISERVE_DEVICE, ROISERVE_PRECISION]",
    )
    parser.set_defaults(load=load)


def _open_client(given: Namespace) -> BlockingCalls:
    if given.local is None:
        return connect(
            given.server, given.token_file, given.ca_file, given.cert_file, given.key_file
        )
    if given.model:
        raise invalid("--local names the model, so leave out --model")
    client: BlockingCalls = given.load(given.local)
    return client


def run(given: Namespace) -> int:
    """Find the objects in images."""
    from roiserve_client._cli import drawing

    draw = given.draw
    photos = find_photos(given.paths, skip=draw)
    pictures = drawing.drawing_paths(photos, draw) if draw else []
    with _open_client(given) as client:
        if draw:
            draw.mkdir(parents=True, exist_ok=True)
        outcomes = client.detect_folder(
            photos,
            given.model,
            given.min_score,
            labels=given.label,
            boxes_only=given.boxes_only,
            tile=given.tile,
            coco=given.coco,
            annotations=given.annotations,
        )
    (_print_json if given.json else _print_table)(outcomes)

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
    return int(bool(failures))


def _print_json(outcomes: dict[Path, Result | Error]) -> None:
    def fields(outcome: Result | Error) -> dict[str, object]:
        if isinstance(outcome, Error):
            return {"error": str(outcome), "code": outcome.code.name}
        return asdict(outcome)

    entries = [{"file": str(photo), **fields(one)} for photo, one in outcomes.items()]
    print(json.dumps(entries, indent=2))


def _print_table(outcomes: dict[Path, Result | Error]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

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
