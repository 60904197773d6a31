"""Finding the images that a command was pointed at."""

from collections.abc import Iterable
from pathlib import Path

from roiserve.errors import RoiserveError
from roiserve.images.suffixes import SUFFIXES


def find_photos(paths: Iterable[Path], skip: Path | None = None) -> list[Path]:
    """Files as given, and the images anywhere below folders, but for hidden ones and `skip`."""
    photos = []
    for path in paths:
        if not path.exists():
            raise RoiserveError(f"{path} does not exist")
        found = list(_below(path, skip and skip.resolve())) if path.is_dir() else [path]
        if not found:
            raise RoiserveError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))})")
        photos += found
    return photos


def _below(folder: Path, skip: Path | None) -> Iterable[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.suffix.lower() in SUFFIXES:
                yield path
        elif not path.is_symlink() and path.resolve() != skip:
            yield from _below(path, skip)
