"""The names of the files that `detect` writes for each source."""

from collections.abc import Mapping
from pathlib import Path

from roiserve_client._cli.sources import STDIN
from roiserve_client._pages import Page


def distinct_paths(folder: Path, suffixes: Mapping[Page, str]) -> dict[Page, Path]:
    """A path for each source, after its name. Where names repeat, it adds -2, -3 and so on."""
    source_of: dict[Path, Page] = {}
    last_copy: dict[str, int] = {}
    for source, suffix in suffixes.items():
        stem = "stdin" if source.as_file == STDIN else source.as_file.stem
        stem = stem if stem.strip(".") else "image"  # dots alone would name another folder
        path = folder / f"{stem}{suffix}"
        while path in source_of:
            last_copy[stem] = last_copy.get(stem, 1) + 1
            path = folder / f"{stem}-{last_copy[stem]}{suffix}"
        source_of[path] = source
    return {source: path for path, source in source_of.items()}
