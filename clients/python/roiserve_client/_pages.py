"""Pages: how they are numbered and named, and the files that hold them."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple, Union

Stored = Union[Path, bytes]
"""A file that can be read more than once: on a disk, or in memory."""
TIFF_SUFFIXES = {".tif", ".tiff"}
_START_BYTES = 1024


class Page(NamedTuple):
    """One image among several files: an image, or a page of a document."""

    file: Path
    number: int | None = None
    """From 1. A file that is just one image has none."""

    @property
    def as_file(self) -> Path:
        """The path that it would have as an image of its own. Outputs are named after it."""
        if self.number is None:
            return self.file
        stem = "stdin" if str(self.file) == "-" else self.file.stem
        suffix = ".tif" if self.file.suffix.lower() in TIFF_SUFFIXES else ".png"
        return self.file.with_name(f"{stem}-page-{self.number:03}{suffix}")


def as_stored(image: object) -> Stored | None:
    """An image as a stored file, unless it is pixels or a pipe."""
    if isinstance(image, (bytes, bytearray, memoryview)):
        return bytes(image)
    if isinstance(image, (str, os.PathLike)) and os.path.isfile(image):  # noqa: PTH113 - it cannot raise
        return Path(image)
    return None


def open_stored(file: Stored) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def read_head(file: Stored) -> bytes:
    """Enough to tell its format, or nothing if it cannot be read."""
    try:
        with open_stored(file) as opened:
            return opened.read(_START_BYTES)
    except OSError:
        return b""
