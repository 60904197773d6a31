"""What becomes of a file: all of its rows, or none yet."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from roiserve_client.cli.entries import Entry
from roiserve_common.errors import Error

COLUMNS = (
    *("file", "page", "frame", "seconds", "width", "height", "detections", "points_per_pixel"),
    *("error", "code", "model", "model_version", "model_digest"),
    *("request_id", "batch_size", "timings"),
)
"""Every row has them all, since readers guess a folder's columns from its first rows."""
_MAX_BYTES_IN_MEMORY = 256 << 10
_SAMPLED_BYTES = 256 << 10  # past this, a file's row may lie beyond what DuckDB samples


def filled_columns(row: Mapping[str, Any]) -> set[str]:
    """The columns that are neither null nor empty, so that a reader can tell their types."""
    return {column for column, value in row.items() if value not in (None, [])}


class Postponed(NamedTuple):
    """A file that failed through no fault of its own. It gets no row, so the next run tries it."""

    name: str
    cause: str


class FileRows:
    """One file's rows, as lines of JSON. Those of a long clip wait on the disk."""

    def __init__(self, name: str, model_version: str) -> None:
        self.name, self.model_version = name, model_version
        self.size = 0
        """In bytes."""
        self.error = ""
        """The first that a row has, with its place."""
        self.is_missing = False
        """Whether its worker found no such file."""
        self.filled_columns: set[str] = set()
        self._first_lines: list[bytes] = []
        self._lines = SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115 - see `close`

    def add(self, entry: Entry) -> None:
        row = dict.fromkeys(COLUMNS) | entry.fields()
        row |= {"file": self.name, "model_version": self.model_version}
        if isinstance(entry.outcome, Error):
            message = str(entry.outcome).replace(str(entry.source), self.name)  # not a download's
            row["error"] = message.encode(errors="backslashreplace").decode()
            self.error = self.error or f"{replace(entry, url=self.name).location}: {row['error']}"
        line = json.dumps(row, separators=(",", ":")).encode() + b"\n"
        new_columns = filled_columns(row) - self.filled_columns
        if new_columns and self.size > _SAMPLED_BYTES:
            self._first_lines.append(line)  # such as the error that ends a long clip
        else:
            self._lines.write(line)
        self.filled_columns |= new_columns
        self.size += len(line)

    def lines(self) -> Iterator[bytes]:
        self._lines.seek(0)
        return chain(self._first_lines, iter(self._lines.readline, b""))

    def close(self) -> None:
        self._lines.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_first_lines": [], "_lines": list(self.lines())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lines=SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY))  # noqa: SIM115
        self._lines.writelines(state["_lines"])
