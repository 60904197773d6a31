"""The files that `detect --crops` writes."""

import re
from collections.abc import Iterator
from pathlib import Path

from roiserve_client._pages import Page
from roiserve_client.cli.entries import Entry, Pixels
from roiserve_client.cli.output_paths import stable_paths
from roiserve_client.cli.provenance import read_mark, save_with_mark, source_marks
from roiserve_client.cli.sources import Sources
from roiserve_client.results import Result
from roiserve_common.errors import invalid

_PHRASE = "Cropped by roiserve detect"
_CROP_NAME = re.compile(r"(frame-\d+-)?\d{3,}-.*\.png")
_MAX_LABEL_LENGTH = 48


class Crops:
    """A folder for each image or clip, with a PNG of each object's box."""

    action = "crop it"

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder = folder
        self._marks = source_marks(sources, folder, _PHRASE)
        self._folders = stable_paths(
            folder, dict.fromkeys(self._marks, ""), self._marks, _read_folder_mark
        )
        originals = {file.resolve() for file in sources.files}
        self._earlier = {
            path: _earlier_crops(path, self._marks[source], originals)
            for source, path in self._folders.items()
        }
        self._counts: list[int] = []
        folder.mkdir(parents=True, exist_ok=True)

    def save(self, entry: Entry, result: Result, pixels: Pixels) -> None:
        source = Page(entry.source, entry.page)
        folder, mark = self._folders[source], self._marks[source]
        for earlier in self._earlier.pop(folder, ()):  # they would pass for this run's
            earlier.unlink(missing_ok=True)
        frame = f"frame-{entry.frame.number:06}-" if entry.frame else ""
        for number, detection in enumerate(result.detections, 1):
            label = re.sub(r"[^\w-]+", "_", detection.label)[:_MAX_LABEL_LENGTH]
            folder.mkdir(exist_ok=True)
            save_with_mark(
                pixels.crop(detection.box), folder / f"{frame}{number:03}-{label}.png", mark
            )
        self._counts.append(len(result.detections))

    def summary_lines(self) -> Iterator[str]:
        if count := sum(self._counts):
            yield f"Saved {count} {'crop' if count == 1 else 'crops'} in {self._folder}"


def _crops_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _CROP_NAME.fullmatch(path.name)]


def _read_folder_mark(folder: Path) -> str:
    crops = _crops_in(folder) if folder.is_dir() else []
    return read_mark(min(crops)) if crops else ""


def _earlier_crops(folder: Path, mark: str, originals: set[Path]) -> list[Path]:
    """Refuses a folder in which another file is named like a crop."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise invalid(f"--crops would overwrite {folder}; name another folder")
    crops = _crops_in(folder)
    for path in crops:
        if path.resolve() in originals or read_mark(path) != mark:
            raise invalid(f"--crops would overwrite {path}; name another folder")
    return crops
