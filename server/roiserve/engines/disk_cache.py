"""Keeps the results of slow work at a load, so that only a model's first start pays for it."""

import hashlib
from contextlib import suppress
from pathlib import Path

from roiserve.system.files import cache_folder
from roiserve_common.files import write_atomically


def entry_path(section: str, *key: object) -> Path:
    """The file for a result. `key` is everything that the result depends on."""
    return cache_folder() / section / hashlib.sha256(repr(key).encode()).hexdigest()


def write_entry(path: Path, data: bytes) -> None:
    """Stores a result if it can. A cache that is read-only costs only time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
