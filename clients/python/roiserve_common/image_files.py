"""Finds the images in folders."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Iterable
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
    *(".db", ".ini", ".cache", SPARE_SUFFIX),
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
    skipped = {folder.resolve() for folder in skip if folder}
    images = []
    for path in map(Path, [paths] if isinstance(paths, (str, os.PathLike)) else paths):
        if _URL.match(str(path)) and not os.path.lexists(path):
            url = redact_passwords(str(path).replace(":/", "://", 1))
            raise invalid(
                f"{url} is a URL, and roiserve fetches none. Save the file first, or pipe it in: "
                f"curl -sL URL | roiserve detect -"
            )
        if not path.exists():
            raise invalid(f"{path} does not exist")
        found = _images_below(path, skipped, suffixes) if path.is_dir() else [path]
        if not found:
            raise invalid(f"{path} holds no images ({', '.join(sorted(suffixes))})")
        images += found
    return list(dict.fromkeys(images))


def _images_below(folder: Path, skip: set[Path], suffixes: Collection[str]) -> list[Path]:
    """Warns of the other files, which may be images in a format that the server cannot read."""
    files, known = list(_below(folder, skip)), {*suffixes, *_NOT_IMAGES}
    others = [str(file) for file in files if file.suffix.lower() not in known]
    if others:
        named = ", ".join(map(repr, others[:_MAX_NAMED]))
        more = f" and {len(others) - _MAX_NAMED} more" if len(others) > _MAX_NAMED else ""
        _log.warning(
            "warning: left out, since they are not named like images that we read: %s%s",
            named,
            more,
        )
    return [file for file in files if file.suffix.lower() in suffixes]


def _below(folder: Path, skip: set[Path]) -> Iterable[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not path.is_symlink() and path.resolve() not in skip:
            yield from _below(path, skip)
