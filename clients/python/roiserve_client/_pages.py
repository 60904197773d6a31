"""Names one image among several files: a photo, or a page of a document."""

from pathlib import Path
from typing import NamedTuple


class Page(NamedTuple):
    file: Path
    number: int | None = None
    """From 1. A file that is just one image has none."""

    @property
    def as_file(self) -> Path:
        """The path that it would have as an image of its own. Outputs are named after it."""
        if self.number is None:
            return self.file
        stem = "stdin" if str(self.file) == "-" else self.file.stem
        return self.file.with_name(f"{stem}-page-{self.number:03}.png")
