"""Prints `detect`'s results as they arrive: as a table, or as one JSON list."""

import json
import os
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from roiserve_client._cli.video import Frame, is_video
from roiserve_client._errors import Error
from roiserve_client._results import Result
from roiserve_client._text import printable

_NOTHING = "(nothing)"
_MAX_LABEL_WIDTH = 24


def discard_output() -> None:
    """Sends what is printed from now on nowhere. Otherwise even exiting would fail to flush it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def flush_output() -> None:
    """Writes what is still buffered, since a failure at exit could not be explained."""
    try:
        print(end="", flush=True)
    except OSError:
        discard_output()
        raise


class Table:
    """A row for each object. The columns' widths are known before any result."""

    def __init__(self, sources: Sequence[Path], labels: Sequence[str]) -> None:
        self._has_frames = any(map(is_video, sources))
        self._file_width = max(cell_len(printable(name)) for name in ("file", *sources))
        longest_label = max(cell_len(printable(name)) for name in (_NOTHING, *labels))
        self._label_width = min(longest_label, _MAX_LABEL_WIDTH)
        self._rows = [self._row("file", "frame", "label", "score", "x1", "y1", "x2", "y2")]

    def add(self, source: Path, outcome: Result | Error, frame: Frame | None = None) -> None:
        if isinstance(outcome, Error):
            return
        number = str(frame.number) if frame else ""
        for one in outcome.detections:
            edges = (f"{edge:.0f}" for edge in one.box)
            self._rows.append(self._row(source, number, one.label, f"{one.score:.2f}", *edges))
        if not outcome.detections:
            self._rows.append(self._row(source, number, _NOTHING))
        print(*self._rows, sep="\n", flush=True)
        self._rows = []

    def close(self) -> None:
        """A table has no ending."""

    def _row(self, source: object, frame: str, label: str, *numbers: str) -> str:
        cells = [_padded(source, self._file_width)]
        if self._has_frames:
            cells.append(f"{frame:>5}")
        cells += [_padded(label, self._label_width), *(f"{number:>5}" for number in numbers)]
        return "  ".join(cells).rstrip()


def _padded(text: object, width: int) -> str:
    safe = printable(text)
    return set_cell_size(safe, max(width, cell_len(safe)))


class JsonList:
    """An entry for each image or frame."""

    def __init__(self) -> None:
        self._separator = "[\n"

    def add(self, source: Path, outcome: Result | Error, frame: Frame | None = None) -> None:
        entry: dict[str, object] = {"file": str(source)}
        if frame:
            entry |= {"frame": frame.number, "seconds": round(frame.seconds, 6)}
        if isinstance(outcome, Error):
            entry |= {"error": str(outcome), "code": outcome.code.name}
        else:
            entry |= asdict(outcome)
        sys.stdout.write(self._separator + textwrap.indent(json.dumps(entry, indent=2), "  "))
        sys.stdout.flush()
        self._separator = ",\n"

    def close(self) -> None:
        has_begun = not self._separator.startswith("[")
        if has_begun:
            print("\n]")
