"""Names a job's parts, so that a reader which samples the first few sees every column's type.

DuckDB takes the types of JSON from the first 32 files, and reads a column that is null there as
null everywhere. So a file that is the first to fill a column, such as `error`, late in a job gets a
leading part, whose name sorts before the others. Runs that overlap must agree on each part's name,
so an empty part announces that the next one leads.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from roiserve_client.cli.batch.rows import FileRows, filled_columns

_SAMPLED_PARTS = 16  # the rest of the reader's 32 is left for the leading ones
_LEADING = "part-0-"


class Parts:
    """Each part's name by its number, and the columns that the sampled parts have filled."""

    def __init__(self, format: str, existing_names: Iterable[str]) -> None:
        self._format = format
        pattern = re.compile(rf"(?:part-|{_LEADING})(\d{{8}})\.{format}")
        matches = filter(None, map(pattern.fullmatch, existing_names))
        self._names = {int(match[1]): match[0] for match in matches}
        self.existing = sorted(self._names)
        self._sampled_columns: set[str] = set()

    def name(self, part: int) -> str:
        return self._names.get(part, f"part-{part:08}.{self._format}")

    def is_sampled(self, part: int) -> bool:
        """Whether readers guess the columns' types from this part. With Parquet they need not."""
        is_early = part < _SAMPLED_PARTS or self.name(part).startswith(_LEADING)
        return is_early and self._format == "jsonl"

    def contents(self, part: int, waiting: list[FileRows]) -> list[FileRows]:
        """The waiting files that this part is to hold. An empty one precedes a leading one."""
        if self._format == "jsonl" and part >= _SAMPLED_PARTS:
            for rows in waiting:
                if not rows.filled_columns <= self._sampled_columns:
                    return [rows] if self.is_sampled(part) else []
        return waiting

    def note_empty(self, part: int) -> None:
        self._names.setdefault(part + 1, f"{_LEADING}{part + 1:08}.{self._format}")

    def note_sampled(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self._sampled_columns |= filled_columns(json.loads(line))
