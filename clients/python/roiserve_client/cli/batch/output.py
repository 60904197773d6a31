"""A job's results, in which no file has its rows twice, whoever is killed and whenever.

The parts are the only record of what is done, so nothing can disagree with them. All of a file's
rows are in one part, and a part appears whole or not at all.

Runs that overlap need no lock. Each writes the lowest part that it does not know of, and the write
fails if that part exists. It then reads that part, drops the files that are in it, and tries the
next. So whoever writes a part has read all the others.
"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

from roiserve_client._concurrency import map_in_order, thread_pool
from roiserve_client.cli.batch.folders import open_folder
from roiserve_client.cli.batch.formats import FORMATS
from roiserve_client.cli.batch.parts import Parts
from roiserve_client.cli.batch.rows import FileRows
from roiserve_client.cli.name_lists import NameSet
from roiserve_common.errors import invalid, require_extra

MANIFEST = "_roiserve"
"""Says how the rows were made. With no suffix, no reader takes it for a part."""
_LAYOUT_VERSION = 1
_MAX_PART_BYTES = 4 << 20  # so that DuckDB's sample of 20,480 rows reaches its last file
_MAX_PART_SECONDS = 60
_READERS = 4
_log = logging.getLogger("roiserve_client")


class Output:
    """Reads what earlier runs have done, and refuses a folder that holds other results."""

    def __init__(self, location: str, format: str, settings: Mapping[str, Any]) -> None:
        if format == "parquet":
            require_extra("Parquet", "pyarrow", extra="batch")
        self.location, self._format = location, FORMATS[format]
        self.done = NameSet()
        """The files that have their rows in a part."""
        self.files_written = 0
        self._folder = open_folder(location)
        self._manifest = {"layout": _LAYOUT_VERSION, "format": format, **_options(settings)}
        self._is_claimed = False
        names = self._folder.names()
        self._parts = Parts(format, names)
        self._known_parts: set[int] = set()
        self._next_part = 0
        self._pending: dict[str, FileRows] = {}
        self._pending_bytes = 0
        self._due_at, self._interval = 0.0, 1.0  # the first parts are small, to be looked at
        self._resume(names)

    def require_version(self, model_version: str) -> None:
        self._require({"model_version": model_version})

    def add(self, rows: FileRows) -> None:
        if rows.model_version != self._manifest.get("model_version"):
            self.require_version(rows.model_version)
        if self._pending.setdefault(rows.name, rows) is rows:
            self._pending_bytes += rows.size

    def flush_if_due(self) -> None:
        is_due = self._pending_bytes >= _MAX_PART_BYTES or time.monotonic() >= self._due_at
        if self._pending and is_due:
            try:
                self._flush()
            except Exception:
                self._pending = {}  # or `close` would wait for the same fault again
                raise
            self._due_at = time.monotonic() + self._interval
            self._interval = min(2 * self._interval, _MAX_PART_SECONDS)

    def close(self) -> None:
        """Writes the rows in hand. It may follow a write that was interrupted at any point."""
        if self._pending:
            self._flush()

    def _resume(self, names: list[str]) -> None:
        try:
            self._require(self._read_manifest())
        except FileNotFoundError:
            if names:
                raise invalid(
                    f"{self.location} holds {min(names)}, and no job of `roiserve batch`. Give "
                    f"--out a new or empty folder"
                ) from None
        parts = self._parts.existing
        with thread_pool(_READERS) as pool:
            for part, files in zip(parts, map_in_order(pool, self._read_part, parts, _READERS)):
                self._note(part, files)

    def _flush(self) -> None:
        if not self._is_claimed:
            self._claim()
        while waiting := [rows for name, rows in self._pending.items() if name not in self.done]:
            while self._next_part in self._known_parts:
                self._next_part += 1
            files = self._parts.contents(self._next_part, waiting)
            if self._write_part(self._next_part, files):
                self._note(self._next_part, [rows.name for rows in files])
                self.files_written += len(files)
            else:
                self._note(self._next_part, self._read_part(self._next_part))
        written, self._pending, self._pending_bytes = self._pending, {}, 0
        for rows in written.values():
            rows.close()

    def _note(self, part: int, names: list[str]) -> None:
        for name in names:
            self.done.add(name)
        if not names:
            self._parts.note_empty(part)
        if self._parts.is_sampled(part):
            with self._folder.open(self._parts.name(part)) as file:
                self._parts.note_sampled(file)
        self._known_parts.add(part)  # last, so that after Ctrl-C the part is read again

    def _write_part(self, part: int, files: list[FileRows]) -> bool:
        lines = chain.from_iterable(rows.lines() for rows in files)
        return self._folder.create(self._parts.name(part), partial(self._format.write, lines))

    def _read_part(self, part: int) -> list[str]:
        name = self._parts.name(part)
        with self._folder.open(name) as file:
            try:
                return list(dict.fromkeys(self._format.read_names(file)))
            except ValueError as error:
                raise invalid(
                    f"{name} in {self.location} is damaged. Delete it, and its files will be "
                    f"done again. (The cause: {error})"
                ) from None

    def _claim(self) -> None:
        """Waits for the first rows, so that a mistyped option leaves the folder free."""
        text = json.dumps(self._manifest, indent=2).encode() + b"\n"

        def create() -> bool:
            return self._folder.create(MANIFEST, lambda file: file.write(text))

        try:
            self._require(self._read_manifest())
        except FileNotFoundError:
            if not create():
                self._require(self._read_manifest())
        if create():
            _log.warning(
                "warning: the store ignores conditional writes, so start only one run at a time"
            )
        self._is_claimed = True

    def _read_manifest(self) -> dict[str, Any]:
        with self._folder.open(MANIFEST) as file:
            try:
                return dict(json.load(file))
            except (ValueError, TypeError) as error:
                raise invalid(f"{MANIFEST} in {self.location} is damaged: {error}") from None

    def _require(self, fields: Mapping[str, Any]) -> None:
        """Adopts the fields that are new, and refuses those that differ."""
        for name, value in fields.items():
            if (known := self._manifest.setdefault(name, value)) != value:
                raise invalid(
                    f"{self.location} would mix results whose {name} is {json.dumps(known)} and "
                    f"{json.dumps(value)}. Resume with the same options and model, or give --out "
                    f"a new folder"
                )


def _options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that change the rows, as JSON gives them back. The model counts by its version."""
    options = {**settings, "labels": sorted(set(settings["labels"] or ())) or None}
    del options["model"]
    return dict(json.loads(json.dumps(options)))
