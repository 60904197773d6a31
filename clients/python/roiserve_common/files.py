"""Output files, which appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from roiserve_common.errors import invalid


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file to fill, which replaces `path` only if the block succeeds.

    A link is followed, and a replaced file's permissions are kept.
    """
    if _is_stream(path):
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    partial = target.with_name(f".{uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # name the file that was wanted
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Afterwards the file holds all of `data`, or what it held before, even after a power cut."""
    with atomic_write(path) as file:
        file.write(data)


def require_writable(path: Path) -> None:
    """Refuses a path that `atomic_write` would fail on, before any work is done for it."""
    folder = path.resolve().parent
    if path.is_dir():
        raise invalid(f"cannot write {path}: it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise invalid(f"cannot write {path}: it is read-only")
    if not (_is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))):
        raise invalid(f"cannot write {path}: its folder is missing or read-only")


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which must not be replaced."""
    return path.is_fifo() or path.is_char_device()
