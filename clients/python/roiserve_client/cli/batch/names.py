"""Files' names as the rows give them.

A name is an absolute path or a URL, so it means the same to every run and every machine. JSON and
Parquet hold only Unicode, so a path that is not UTF-8 becomes a file:// URL with percent escapes.
"""

import os
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

_ESCAPED = "file://"


def name_of(path: str) -> str:
    """The name of an absolute path."""
    raw = os.fsencode(path)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return _ESCAPED + quote(raw)


def is_local(name: str) -> bool:
    return name.startswith(("/", _ESCAPED))


def path_of(name: str) -> Path:
    """The inverse of `name_of`."""
    is_escaped = name.startswith(_ESCAPED)
    return Path(
        os.fsdecode(unquote_to_bytes(name[len(_ESCAPED) :]) if is_escaped else name.encode())
    )
