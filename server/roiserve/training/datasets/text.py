"""Text and numbers in annotation files, and what becomes of a file that cannot be read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from roiserve.core.errors import DataError
from roiserve.system.parsers import MAX_TEXT_BYTES, read_bounded

READ_ERRORS = (
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    SyntaxError,
)
"""What reading raises for a file that is not what it should be. XML's error is a `SyntaxError`."""


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """The lines that are not blank. Raises `ValueError` or `OSError` with the cause."""
    try:
        text = read_bounded(path, max_bytes).decode("utf-8-sig")
    except UnicodeError:
        raise ValueError("it is not UTF-8 text") from None
    if "\0" in text:
        raise ValueError("it is not UTF-8 text: it has zero bytes, as UTF-16 does")
    return [line.strip() for line in text.splitlines() if line.strip()]


def contains_ascii(data: bytes, word: bytes) -> bool:
    """Whether an ASCII word is in a file, which UTF-16 and UTF-32 spread out with zero bytes."""
    return word in data.replace(b"\0", b"")


def number(value: object) -> float:
    """A number that may be written with a decimal comma. Anything else gives NaN."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"an entry has no {error}"
    return str(error.strerror if isinstance(error, OSError) else error)[:300]


@contextmanager
def fail_if_unreadable(path: Path) -> Iterator[None]:
    """For reading a file that names the classes or the splits. Without it, all would be misread."""
    try:
        yield
    except READ_ERRORS as error:
        raise DataError(f"cannot read {path}: {_cause(error)}") from error


class Warnings(list[str]):
    """What was left out or changed while a folder was read."""

    unreadable: str | None = None
    """The first file that was left out whole, and why."""

    @contextmanager
    def skip_if_unreadable(self, path: Path) -> Iterator[None]:
        """For reading one file of labels. If that fails, it is noted, and the run goes on."""
        try:
            yield
        except READ_ERRORS as error:
            self.append(f"{path}: left out, since it cannot be read: {_cause(error)}")
            self.unreadable = self.unreadable or f"cannot read {path}: {_cause(error)}"
