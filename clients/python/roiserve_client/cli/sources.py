"""Sorts `detect`'s arguments by the kind of source, since each kind is read in its own way."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from roiserve_client._images import MAP_SUFFIXES
from roiserve_client._pages import TIFF_SUFFIXES, Page, as_stored, read_head
from roiserve_client._pdf import Pdf, is_pdf
from roiserve_client._tiff import Tiff
from roiserve_client.cli import video
from roiserve_client.cli.map_files import is_map, require_geo
from roiserve_common.errors import Error, invalid
from roiserve_common.image_files import IMAGE_SUFFIXES, find_images
from roiserve_common.tiff_pages import is_tiff

STDIN = Path("-")
CAMERA = Path("camera")
"""Stands for a camera among the clips, and so names its outputs."""
_SUFFIXES = {*IMAGE_SUFFIXES, *MAP_SUFFIXES, ".pdf"}


@dataclass
class Sources:
    files: list[Path]
    """Those of every kind."""
    stdin: bytes = b""
    stills: list[Page] = field(default_factory=list)
    """Images and pages, which take one call each."""
    documents: dict[Path, Pdf | Tiff] = field(default_factory=dict)
    """The files that those pages are in."""
    maps: list[Path] = field(default_factory=list)
    clips: list[Path] = field(default_factory=list)
    camera: video.Camera | None = None

    @property
    def images(self) -> list[Page]:
        """All that get a single entry."""
        return [*self.stills, *map(Page, self.maps)]


def find_sources(args: Namespace) -> Sources:
    if args.geojson:
        require_geo()
    if any(map(video.is_camera, args.paths)):
        if len(args.paths) > 1:
            raise invalid("a camera never ends, so give each one a command of its own")
        return Sources([], clips=[CAMERA], camera=video.Camera(args.paths[0]))
    paths = map(Path, args.paths)
    outputs = args.draw, args.crops, args.coco_dataset and dataset_images(args.coco_dataset)
    found = ([path] if path == STDIN else find_images(path, outputs, _SUFFIXES) for path in paths)
    sources = Sources(list(dict.fromkeys(file for some in found for file in some)))
    if STDIN in sources.files:
        sources.stdin = sys.stdin.buffer.read()
    for file in sources.files:
        if is_map(file, args):
            sources.maps.append(file)
        elif document := _as_document(sources.stdin if file == STDIN else file):
            numbers = [args.page] if args.page else range(1, document.page_count + 1)
            sources.stills += [Page(file, number) for number in numbers]
            sources.documents[file] = document
        elif video.is_video(file):
            sources.clips.append(file)
        else:
            sources.stills.append(Page(file))
    return sources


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


def _as_document(source: Path | bytes) -> Pdf | Tiff | None:
    """A PDF, or a TIFF of several pages. An image's name is believed, to spare opening each one."""
    is_image = isinstance(source, Path) and source.suffix.lower() in IMAGE_SUFFIXES - TIFF_SUFFIXES
    if is_image or (file := as_stored(source)) is None:
        return None
    with suppress(Error):  # its call meets the fault again, and gives it an entry
        if is_pdf(file):
            return Pdf(file)
        if is_tiff(read_head(file)) and (tiff := Tiff(file)).page_count > 1:
            return tiff
    return None
