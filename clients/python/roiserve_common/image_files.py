"""Finds the images in folders."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from roiserve_common.credentials import File
from roiserve_common.errors import invalid
from roiserve_common.terminal import redact_passwords

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif"),
}
SPARE_SUFFIX = ".new"
"""Marks an output that was not allowed to replace an earlier one. It comes last, so that a reader
of data sets does not take both files for labels."""
_NOT_IMAGES = {  # labels and notes, which lie beside images
    *(".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".names", ".md", ".xmp"),
    *(".db", ".ini", ".cache", ".parquet", SPARE_SUFFIX),
}
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # a path has lost its second slash
_MAX_NAMED = 10
_log = logging.getLogger("roiserve_client")


def find_images(
    paths: File | Iterable[File],
    skip: Iterable[Path | None] = (),
    suffixes: Collection[str] = IMAGE_SUFFIXES,
) -> list[Path]:
    """Files as given, and the images anywhere below folders, but for hidden ones and `skip`."""
    return list(dict.fromkeys(map(Path, each_image(paths, skip, suffixes))))


def each_image(
    paths: File | Iterable[File], skip: Iterable[Path | None], suffixes: Collection[str]
) -> Iterator[str]:
    """`find_images`, as they are found. Overlapping paths give a file more than once."""
    skipped = {folder.resolve() for folder in skip if folder}
    given = list(map(Path, [paths] if isinstance(paths, (str, os.PathLike)) else paths))
    for path in given:
        if _URL.match(str(path)) and not os.path.lexists(path):
            url = redact_passwords(str(path).replace(":/", "://", 1))
            raise invalid(
                f"{url} is a URL, and roiserve fetches none. Save the file first, or pipe it in: "
                f"curl -sL URL | roiserve detect -"
            )
        if not path.exists():
            raise invalid(f"{path} does not exist")
    for path in given:
        if path.is_dir():
            yield from only_images(files_below(path, skipped), path, suffixes)
        else:
            yield str(path)


def only_images(files: Iterable[str], folder: object, suffixes: Collection[str]) -> Iterator[str]:
    """Warns of the other files, which may be images in a format that the server cannot read."""
    has_images, others = False, 0
    named: list[str] = []
    for file in files:
        if (suffix := os.path.splitext(file)[1].lower()) in suffixes:  # noqa: PTH122 - it is quicker
            has_images = True
            yield file
        elif suffix not in _NOT_IMAGES and (others := others + 1) <= _MAX_NAMED:
            named.append(repr(file))
    if others:
        _log.warning(
            "warning: left out, since they are not named like images that we read: %s%s",
            ", ".join(named),
            f" and {others - _MAX_NAMED} more" if others > _MAX_NAMED else "",
        )
    if not has_images:
        raise invalid(f"{folder} holds no images ({', '.join(sorted(suffixes))})")


def files_below(
    folder: Path,
    skip: Collection[Path] = (),
    in_order: bool = True,
    on_error: Callable[[OSError], None] | None = None,
) -> Iterator[str]:
    """The paths at any depth, but for hidden ones, links to folders and the folders in `skip`.

    Without `in_order`, the first comes before its folder has been read to the end. A folder that
    cannot be read is an error, unless `on_error` takes it.
    """
    start, folders = str(folder / "x")[:-1], set()

    def names() -> Iterator[str]:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    # `Path.is_dir` raises for some broken links, which would end the listing.
                    if entry.name[0] == "." or (entry.is_symlink() and os.path.isdir(entry)):  # noqa: PTH112
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.add(entry.name)
                    yield entry.name
        except OSError as error:
            if not on_error:
                raise
            on_error(error)

    for name in sorted(names()) if in_order else names():
        if name not in folders:
            yield start + name
        elif not skip or (folder / name).resolve() not in skip:
            yield from files_below(folder / name, skip, in_order, on_error)
