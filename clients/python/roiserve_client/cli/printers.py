"""Prints `detect`'s results as they arrive: as a table, or as one JSON list."""

from __future__ import annotations

import json
import sys
import textwrap
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from roiserve_client.cli.entries import Entry
from roiserve_client.cli.sources import Sources
from roiserve_common.errors import Error
from roiserve_common.terminal import printable

_NOTHING = "(nothing)"
_MAX_LABEL_WIDTH = 24


class Table:
    """A row for each object. Its columns suit the first files, and a later one may add to them."""

    def __init__(self, sources: Sources, labels: Sequence[str]) -> None:
        self._has_pages = any(still.number for still in sources.stills)
        self._has_frames = bool(sources.clips)
        names = [sources.camera.name] if sources.camera else sources.files
        self._file_width = max(cell_len(printable(name)) for name in ("file", *names))
        longest_label = max(cell_len(printable(name)) for name in (_NOTHING, *labels))
        self._label_width = min(longest_label, _MAX_LABEL_WIDTH)
        self._rows = [self._heading()]

    def begin(self) -> None:
        """The heading waits for the first row."""

    def add(self, entry: Entry) -> None:
        if isinstance(entry.outcome, Error):
            return
        if (entry.page and not self._has_pages) or (entry.frame and not self._has_frames):
            self._has_pages |= bool(entry.page)
            self._has_frames |= bool(entry.frame)
            self._rows = [self._heading()]
        self._file_width = max(self._file_width, cell_len(printable(entry.source_name)))
        frame = entry.frame.number if entry.frame else ""
        source_cells = self._source_cells(entry.source_name, entry.page or "", frame)
        for detection in entry.outcome.detections:
            edges = (f"{edge:.0f}" for edge in detection.box)
            self._rows.append(
                self._row(source_cells, detection.label, f"{detection.score:.2f}", *edges)
            )
        if not entry.outcome.detections:
            self._rows.append(self._row(source_cells, _NOTHING))
        print(*self._rows, sep="\n", flush=True)
        self._rows = []

    def close(self) -> None:
        """A table has no ending."""

    def _heading(self) -> str:
        source_cells = self._source_cells("file", "page", "frame")
        return self._row(source_cells, "label", "score", "x1", "y1", "x2", "y2")

    def _source_cells(self, source: object, page: int | str, frame: int | str) -> str:
        cells = [_pad(source, self._file_width)]
        if self._has_pages:
            cells.append(f"{page:>4}")
        if self._has_frames:
            cells.append(f"{frame:>5}")
        return "  ".join(cells)

    def _row(self, source_cells: str, label: str, *numbers: str) -> str:
        cells = [
            source_cells,
            _pad(label, self._label_width),
            *(f"{number:>5}" for number in numbers),
        ]
        return "  ".join(cells).rstrip()


def _pad(text: object, width: int) -> str:
    safe = printable(text)
    return set_cell_size(safe, max(width, cell_len(safe)))


class JsonList:
    """An entry for each image, page or frame."""

    def __init__(self) -> None:
        self._has_begun, self._separator = False, "\n"

    def begin(self) -> None:
        """Opens the list, so that there is one even if no entry comes."""
        if not self._has_begun:
            self._has_begun = True
            sys.stdout.write("[")

    def add(self, entry: Entry) -> None:
        text = json.dumps(entry.fields(), indent=2)
        self.begin()
        sys.stdout.write(self._separator + textwrap.indent(text, "  "))
        sys.stdout.flush()
        self._separator = ",\n"

    def close(self) -> None:
        if self._has_begun:
            print("\n]")
