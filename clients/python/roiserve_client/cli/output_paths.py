"""The names of the files that `detect` writes for each source."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from roiserve_client._pages import Page
from roiserve_client.cli.provenance import names_a_source
from roiserve_client.cli.sources import STDIN

_COPY_NUMBER = re.compile(r"-\d+(?=(\.\w+)?$)")


def distinct_paths(
    folder: Path, suffixes: Mapping[Page, str], taken: Collection[Path] = ()
) -> dict[Page, Path]:
    """A path for each source, after its name. Where names repeat, it adds -2, -3 and so on."""
    source_of: dict[Path, Page] = {}
    last_copy: dict[str, int] = {}
    for source, suffix in suffixes.items():
        stem = _stem(source)
        path = folder / f"{stem}{suffix}"
        while path in source_of or path in taken:
            last_copy[stem] = last_copy.get(stem, 1) + 1
            path = folder / f"{stem}-{last_copy[stem]}{suffix}"
        source_of[path] = source
    return {source: path for path, source in source_of.items()}


def stable_paths(
    folder: Path,
    suffixes: Mapping[Page, str],
    marks: Mapping[Page, str],
    read_mark: Callable[[Path], str],
) -> dict[Page, Path]:
    """`distinct_paths` across runs: a source keeps the path that has its mark, and no other may."""
    names = {_stem(source) + suffix for source, suffix in suffixes.items()}
    alike = [
        path
        for path in (sorted(folder.iterdir()) if folder.is_dir() else ())
        if path.name in names or _COPY_NUMBER.sub("", path.name) in names
    ]
    taken = {path: mark for path in alike if names_a_source(mark := read_mark(path))}
    unclaimed = {mark: path for path, mark in reversed(taken.items())}
    kept = {
        source: unclaimed.pop(marks[source]) for source in suffixes if marks[source] in unclaimed
    }
    new = {source: suffix for source, suffix in suffixes.items() if source not in kept}
    return kept | distinct_paths(folder, new, taken)


def _stem(source: Page) -> str:
    stem = "stdin" if source.as_file == STDIN else source.as_file.stem
    return stem if stem.strip(".") else "image"  # dots alone would name another folder
