"""Finding the images in folders, and showing how far their detection has come."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from roiserve_client._connection import File
from roiserve_client._errors import invalid

SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif"),
}


def find_photos(paths: File | Iterable[File], skip: Path | None = None) -> list[Path]:
    """Files as given, and the images anywhere below folders, but for hidden ones and `skip`."""
    photos = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise invalid(f"{path} does not exist")
        found = list(_below(path, skip and skip.resolve())) if path.is_dir() else [path]
        if not found:
            raise invalid(f"{path} holds no images ({', '.join(sorted(SUFFIXES))})")
        photos += found
    return list(dict.fromkeys(photos))


def _below(folder: Path, skip: Path | None) -> Iterable[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.suffix.lower() in SUFFIXES:
                yield path
        elif not path.is_symlink() and path.resolve() != skip:
            yield from _below(path, skip)


@contextmanager
def progress_bar(total: int, wanted: bool) -> Iterator[Callable[[], None]]:
    """On standard error, if that is a terminal. Yields the function that advances it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, disable=not (wanted and console.is_terminal)
    ) as bar:
        task = bar.add_task("Detecting", total=total)
        yield lambda: bar.advance(task)
