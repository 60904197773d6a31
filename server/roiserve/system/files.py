"""Writing that survives being killed, or a power cut."""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from uuid import NAMESPACE_URL, uuid5

from roiserve.core.errors import RoiserveError

_PARTIAL = ".partial"
_PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


def cache_folder() -> Path:
    """Where we keep what can be made again."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - it cannot raise
    return Path(cache, "roiserve")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only if the block succeeds."""
    path = path.resolve()
    name = f".{uuid5(NAMESPACE_URL, path.as_uri()).hex}{_PARTIAL}"  # the same for a rerun
    if path.is_dir():
        # An empty folder may be a mount point, or someone's working directory, so it is kept.
        partial = path / name
        for leftover in path.glob(f"*{_PARTIAL}"):
            if _PARTIAL_NAME.fullmatch(leftover.name) and leftover.is_dir():
                with _locked_staging_dir(leftover, path):
                    pass  # which removes it
    else:
        partial = path.with_name(name)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise RoiserveError(f"{path} already exists; name another folder, or delete it")
    with _locked_staging_dir(partial, path):
        yield partial
        if path.exists():
            move_files(partial, path)
        else:
            partial.rename(path)


@contextmanager
def _locked_staging_dir(partial: Path, target: Path) -> Iterator[None]:
    """Makes a folder of partial work ours and empty, and removes it afterwards.

    The lock ends with its process, which tells what a killed run has left from a run under way.
    """
    partial.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(partial, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RoiserveError(f"another process is writing {target}") from None
        try:
            for stale in partial.iterdir():
                stale.unlink()
            yield
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    finally:
        os.close(descriptor)


def move_files(source: Path, target: Path) -> None:
    """Moves a folder's files to another. JSON goes last, since it marks a folder as a model."""
    for file in sorted(source.iterdir(), key=lambda file: file.suffix == ".json"):
        file.rename(target / file.name)


def source_digest(*modules: ModuleType) -> str:
    """A digest of the Python files in these modules' packages, to key a cache with."""
    digest = hashlib.sha256()
    for module in modules:
        for source in sorted(Path(module.__file__ or "").parent.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
