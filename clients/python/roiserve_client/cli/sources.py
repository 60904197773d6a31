"""Sorts `detect`'s arguments by the kind of source, since each kind is read in its own way."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Union

from roiserve_client._images import MAP_SUFFIXES
from roiserve_client._pages import TIFF_SUFFIXES, Page, Stored, as_stored, read_head
from roiserve_client._pdf import Pdf, is_pdf
from roiserve_client._tiff import Tiff
from roiserve_client.cli import video
from roiserve_client.cli.map_files import is_map, require_geo
from roiserve_client.cli.name_lists import Backlog, NameSet
from roiserve_common.errors import Error, invalid
from roiserve_common.image_files import IMAGE_SUFFIXES, each_image
from roiserve_common.tiff_pages import is_tiff

STDIN = Path("-")
CAMERA = Path("camera")
"""Stands for a camera among the clips, and so names its outputs."""
SUFFIXES = {*IMAGE_SUFFIXES, *MAP_SUFFIXES, ".pdf"}
"""Those that count in a folder."""
_FILES_AHEAD = 200  # they give a table its columns
Content = Union[Pdf, Tiff, bytes]


class Sources:
    """Some files by their kind. In a large run, the later ones are sorted as they are reached."""

    def __init__(
        self, files: list[Path], options: Mapping[str, Any], later: Backlog | None = None
    ) -> None:
        self.files, self._options, self._later = files, options, later
        self.contents: dict[Path, Content] = {}
        """The documents, and what came on standard input."""
        self.maps: list[Path] = []
        self.clips: list[Path] = []
        self.camera: video.Camera | None = None
        self.stills = [still for file in files for still in self._sort(file)]
        """Images and pages, which take one call each."""
        self._further_stills = 0

    @property
    def images(self) -> list[Page]:
        """All that get a single entry."""
        return [*self.stills, *map(Page, self.maps)]

    @property
    def expected_stills(self) -> int:
        """How many `every_still` will give, by what is known so far."""
        return len(self.stills) + self._further_stills + (self._later.count if self._later else 0)

    def every_still(self) -> Iterator[tuple[Page, Content | None]]:
        """Those of the later files too. After it, `maps` and `clips` are complete."""
        for still in self.stills:
            yield still, self.contents.get(still.file)
        for file in map(Path, self._later or ()):
            stills, content = self._sort(file), self.contents.pop(file, None)
            self._further_stills += len(stills) - 1
            for still in stills:
                yield still, content

    def _sort(self, file: Path) -> list[Page]:
        """Notes a map or a clip, and returns any other file's stills."""
        page, tile = self._options["page"], self._options["tile"]
        source: Stored = file
        if file == STDIN:
            source = self.contents[file] = sys.stdin.buffer.read()
        if is_map(file, bool(tile), bool(self._options.get("geojson"))):
            self.maps.append(file)
        elif document := _as_document(source):
            self.contents[file] = document
            numbers = [page] if page else range(1, document.page_count + 1)
            return [Page(file, number) for number in numbers]
        elif video.is_video(file):
            self.clips.append(file)
        else:
            return [Page(file)]
        return []


def find_sources(args: Namespace) -> Sources:
    if args.geojson:
        require_geo()
    if any(map(video.is_camera, args.paths)):
        if len(args.paths) > 1:
            raise invalid("a camera never ends, so give each one a command of its own")
        sources = Sources([], vars(args))
        sources.clips, sources.camera = [CAMERA], video.Camera(args.paths[0])
        return sources
    names = _names(args)
    # These check every path, and give every name, before the first call.
    needs_all = args.draw or args.crops or args.coco or args.coco_dataset or args.geojson
    files = list(map(Path, islice(names, None if needs_all else _FILES_AHEAD)))
    return Sources(files, vars(args), Backlog(names))


def _names(args: Namespace) -> Iterator[str]:
    outputs = args.draw, args.crops, args.coco_dataset and dataset_images(args.coco_dataset)
    seen = NameSet()
    for is_stdin, paths in groupby(map(Path, args.paths), lambda path: path == STDIN):
        names = [str(STDIN)] if is_stdin else each_image(paths, outputs, SUFFIXES)
        yield from filter(seen.add, names) if len(args.paths) > 1 else names


def dataset_root(dataset: Path) -> Path:
    """The folder that `--coco-dataset` names its images from: the file's own, as a rule.

    In COCO's usual layout, annotations/instances_NAME.json has its images in images/NAME.
    """
    if dataset.absolute().parent.name == "annotations" and dataset.stem.startswith("instances_"):
        return dataset.absolute().parent.parent / "images" / dataset.stem.removeprefix("instances_")
    return dataset.parent


def dataset_images(dataset: Path) -> Path:
    """The folder for the images that `--coco-dataset` saves."""
    return dataset_root(dataset) / f"{dataset.stem}-images"


def is_plain_image(file: Path) -> bool:
    """Whether it has no pages. Its name is believed, to spare opening each one."""
    return (suffix := file.suffix.lower()) in IMAGE_SUFFIXES and suffix not in TIFF_SUFFIXES


def _as_document(source: Path | bytes) -> Pdf | Tiff | None:
    """A PDF, or a TIFF of several pages."""
    is_image = isinstance(source, Path) and is_plain_image(source)
    if is_image or (file := as_stored(source)) is None:
        return None
    with suppress(Error):  # its call meets the fault again, and gives it an entry
        if is_pdf(file):
            return Pdf(file)
        if is_tiff(read_head(file)) and (tiff := Tiff(file)).page_count > 1:
            return tiff
    return None
