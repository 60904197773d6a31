"""Which image of a COCO file each image is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from typing import TypeVar

from roiserve_common.errors import invalid

_Id = TypeVar("_Id")


def ids_from_names(images: Sequence[Path]) -> dict[Path, int | str]:
    """Each file's name without its suffix: as a number if all are numbers, as COCO's are."""
    numbered = all(image.stem.isascii() and image.stem.isdigit() for image in images)
    return _distinct({image: int(image.stem) if numbered else image.stem for image in images})


def ids_by_file_name(
    images: Iterable[tuple[str, _Id]], files: Sequence[Path], source: Path
) -> dict[Path, _Id]:
    """The id of the file whose path ends most like each image's, among those in `source`."""
    by_name = defaultdict(list)
    for file_name, image_id in images:
        path = PurePosixPath(file_name.replace("\\", "/"))
        by_name[path.name].append((path.parts, image_id))
    ids = {}
    for image in files:
        named, own = by_name[image.name], image.absolute().parts
        shared = [_common_suffix_length(own, parts) for parts, _ in named]
        longest = max(shared, default=0)
        named = [entry for entry, length in zip(named, shared) if length == longest]
        if len(named) > 1:
            named = [(parts, image_id) for parts, image_id in named if len(parts) == longest]
        if len(named) != 1:
            raise invalid(f"{source} does not have exactly one image for {image}")
        ids[image] = named[0][1]
    return _distinct(ids)


def _distinct(ids: dict[Path, _Id]) -> dict[Path, _Id]:
    first_with: dict[_Id, Path] = {}
    for image, image_id in ids.items():
        if first_with.setdefault(image_id, image) != image:
            raise invalid(f"{first_with[image_id]} and {image} would both be image {image_id}")
    return ids


def _common_suffix_length(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(eq, reversed(first), reversed(second)))))
