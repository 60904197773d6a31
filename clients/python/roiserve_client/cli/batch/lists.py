"""Reads a list of files, as editors, shells and `find` write one."""

from __future__ import annotations

import os
import sys
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, iterdecode
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from roiserve_client.cli.batch import object_stores
from roiserve_common.errors import invalid

_MAX_PATH_BYTES = 1 << 16


def read_list(location: str) -> Iterator[str]:
    """The lines that are not blank, as they arrive. `location` is a path, a URL or -."""
    with ExitStack() as stack:
        path = Path(location)
        if object_stores.is_url(location):
            path = Path(stack.enter_context(TemporaryDirectory(prefix="roiserve-")), "list")
            object_stores.download(location, path)
        # Not `sys.stdin` itself, whose lock a waiting thread would hold when the process exits.
        source = sys.stdin.fileno() if location == "-" else path
        file = stack.enter_context(open(source, "rb", buffering=0, closefd=location != "-"))
        for line in _lines(_chunks(file), location):
            if (text := line.removeprefix(BOM_UTF8)).strip():  # joined lists have a mark each
                yield os.fsdecode(text)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    """UTF-16, which Windows PowerShell writes, becomes the bytes of paths."""
    read = partial(file.read, _MAX_PATH_BYTES)
    chunks = chain([first := read()], iter(read, b""))
    if first.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return map(os.fsencode, iterdecode(chunks, "utf-16", "replace"))
    return chunks


def _lines(chunks: Iterator[bytes], location: str) -> Iterator[bytes]:
    """They end at newlines, or at NULs if it has any, as `find -print0` writes them."""
    text, has_nuls = b"", False
    for chunk in chunks:
        if b"\n\0" in chunk:  # each letter would pass for a file's name
            raise invalid(f"{location} is in an unknown encoding; save it as UTF-8")
        has_nuls = has_nuls or b"\0" in chunk
        *lines, text = (text + chunk).split(b"\0" if has_nuls else b"\n")
        yield from lines if has_nuls else (line.removesuffix(b"\r") for line in lines)
        if len(text) > _MAX_PATH_BYTES:
            raise invalid(f"{location} is no list of files, since it has so long a line")
    yield text.removesuffix(b"\r")
