"""Lists the files of a job's inputs, without holding their names."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from grpc import StatusCode

from roiserve_client.cli.batch import object_stores
from roiserve_client.cli.batch.lists import read_list
from roiserve_client.cli.batch.names import is_local, name_of, path_of
from roiserve_client.cli.batch.output import MANIFEST
from roiserve_client.cli.name_lists import NameSet
from roiserve_client.cli.sources import SUFFIXES
from roiserve_common.errors import Error, invalid
from roiserve_common.image_files import files_below, only_images
from roiserve_common.terminal import printable

_log = logging.getLogger("roiserve_client")


class Inputs:
    """Refuses an input that does not exist before any work is done."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._folders: list[str] = []
        self._listings = [self._listing(argument) for argument in arguments]
        self.skipped = 0
        """The files that had their rows already."""
        self.unlisted = 0
        """The folders, lists and lines of lists that were passed over for an error."""

    def names(self, skip: NameSet) -> Iterator[str]:
        """Each file's name, once."""
        seen = NameSet()
        for name in filter(seen.add, self._each_name()):
            if name in skip:
                self.skipped += 1
            else:
                yield name

    def should_exist(self, name: str) -> bool:
        """Whether a file that a worker did not find may only be out of its reach.

        A cluster's node may lack its disk. A disk that is unmounted leaves no folder, or an empty
        one.
        """
        if is_local(name):
            name = str(path_of(name))
            if os.path.lexists(name):
                return os.path.exists(name)  # noqa: PTH110 - it cannot raise
            if not _has_entries(Path(name).parent):
                return True
        return name.startswith(tuple(self._folders))

    def _each_name(self) -> Iterator[str]:
        for listing in self._listings:
            with self._passing_over_errors():
                yield from listing

    @contextmanager
    def _passing_over_errors(self) -> Iterator[None]:
        """Or one empty folder would stop every run at the same place."""
        try:
            yield
        except (Error, OSError) as error:
            if isinstance(error, Error) and error.code is not StatusCode.INVALID_ARGUMENT:
                raise  # the store is away, or wants keys
            self._pass_over(error)

    def _pass_over(self, error: Exception) -> None:
        self.unlisted += 1
        _log.error("error: %s", printable(error))

    def _listing(self, argument: str) -> Iterator[str]:
        if object_stores.is_url(argument):
            if argument.endswith("/") or not object_stores.is_file(argument):
                self._folders.append(f"{argument.rstrip('/')}/")
                return _objects_below(argument.rstrip("/"))
        elif Path(argument).is_dir() and argument != "-":
            self._folders.append(f"{Path(argument).resolve()}/")
            return self._files_below(Path(argument).resolve())
        elif argument != "-" and not Path(argument).exists():
            raise invalid(f"{argument} does not exist")
        if argument == "-" or argument.lower().endswith(".txt") or _is_pipe(argument):
            return self._listed_in(argument)
        return iter([_name(argument)])

    def _files_below(self, folder: Path) -> Iterator[str]:
        files = files_below(folder, in_order=False, on_error=self._pass_over)
        return map(name_of, _images_among(files, folder))

    def _listed_in(self, listing: str) -> Iterator[str]:
        for line in read_list(listing):
            with self._passing_over_errors():
                yield _name(line)


def _has_entries(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return False


def _is_pipe(argument: str) -> bool:
    """As a shell's `<(find ...)` is."""
    return not object_stores.is_url(argument) and Path(argument).is_fifo()


def _objects_below(url: str) -> Iterator[str]:
    paths = object_stores.list_below(url)
    visible = (f"{url}/{path}" for path in paths if "/." not in f"/{path}")
    return _images_among(visible, url)


def _images_among(files: Iterator[str], folder: object) -> Iterator[str]:
    """The results may lie among the inputs, which deserves no warning."""
    others = (file for file in files if not file.endswith(f"/{MANIFEST}"))
    return only_images(others, folder, SUFFIXES)


def _name(location: str) -> str:
    """A link to a file is a file of its own, but a folder is the same by any path."""
    if location.startswith("file:///"):
        location = str(path_of(location))
    elif object_stores.is_url(location):
        return location.encode(errors="backslashreplace").decode()
    folder, file = os.path.split(os.path.join(os.getcwd(), location))  # noqa: PTH109, PTH118
    return name_of(f"{_real_folder(folder)}/{file}")


@lru_cache(4096)
def _real_folder(folder: str) -> str:
    return os.path.realpath(folder).rstrip("/")
