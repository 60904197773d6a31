"""The folder of a job's results, on a disk or in an object store. Its files are written once."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Protocol
from uuid import uuid4

from roiserve_client.cli.batch import object_stores
from roiserve_common.errors import invalid

Writer = Callable[[IO[bytes]], object]
_ABANDONED_SECONDS = 3600


class Folder(Protocol):
    def names(self) -> list[str]:
        """Those of its files, but for hidden ones."""

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]: ...

    def create(self, name: str, write: Writer) -> bool:
        """Makes a file appear whole, unless there is one of that name. Returns whether it did."""


def open_folder(location: str) -> Folder:
    return _StoreFolder(location) if object_stores.is_url(location) else _DiskFolder(Path(location))


class _DiskFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        if path.exists() and not path.is_dir():
            raise invalid(f"--out needs a folder, but {path} is a file")
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise invalid(f"cannot write in {path}: it is read-only")
        for partial in path.glob(".part.*.partial"):  # a killed run's, unless it is recent
            with suppress(FileNotFoundError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()

    def names(self) -> list[str]:
        return [path.name for path in self._path.iterdir() if not path.name.startswith(".")]

    def open(self, name: str) -> IO[bytes]:
        return (self._path / name).open("rb")

    def create(self, name: str, write: Writer) -> bool:
        partial, target = self._path / f".part.{uuid4().hex}.partial", self._path / name
        try:
            with partial.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            try:
                os.link(partial, target)  # a rename would replace another run's file
            except FileExistsError:
                return False
            except OSError:  # FAT and some network file systems have no links
                if target.exists():
                    return False
                partial.rename(target)
            return True
        finally:
            partial.unlink(missing_ok=True)


class _StoreFolder:
    """An object appears whole when its upload ends, so it needs no rename."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    def names(self) -> list[str]:
        return [name for name in object_stores.list_below(self._url) if not name.startswith(".")]

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with TemporaryDirectory(prefix="roiserve-") as scratch:
            object_stores.download(f"{self._url}/{name}", path := Path(scratch, name))
            with path.open("rb") as file:
                yield file

    def create(self, name: str, write: Writer) -> bool:
        with TemporaryDirectory(prefix="roiserve-") as scratch:
            with (path := Path(scratch, name)).open("wb") as file:
                write(file)
            return object_stores.create(f"{self._url}/{name}", path)
