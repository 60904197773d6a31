"""The files that `detect --crops` writes."""

import re
from collections.abc import Iterator
from pathlib import Path

from roiserve_client._cli.entries import Entry, Pixels
from roiserve_client._cli.marks import mark_in, save_marked
from roiserve_client._cli.names import distinct_paths
from roiserve_client._cli.sources import Sources
from roiserve_client._errors import invalid
from roiserve_client._pages import Page
from roiserve_client._results import Result

_MARK = "Cropped by roiserve detect"
_CROP_NAME = re.compile(r"(frame-\d+-)?\d{3,}-.*\.png")
_MAX_LABEL_LENGTH = 48


class Crops:
    """A folder for each image or clip, with a PNG of each object's box."""

    action = "crop it"

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder = folder
        everything = (*sources.images, *map(Page, sources.clips))
        self._folders = distinct_paths(folder, dict.fromkeys(everything, ""))
        originals = {file.resolve() for file in sources.files}
        self._earlier = {one: _earlier_crops(one, originals) for one in self._folders.values()}
        self._counts: list[int] = []
        folder.mkdir(parents=True, exist_ok=True)

    def save(self, entry: Entry, result: Result, pixels: Pixels) -> None:
        folder = self._folders[Page(entry.source, entry.page)]
        for earlier in self._earlier.pop(folder, ()):  # they would pass for this run's
            earlier.unlink(missing_ok=True)
        frame = f"frame-{entry.frame.number:06}-" if entry.frame else ""
        for number, one in enumerate(result.detections, 1):
            label = re.sub(r"[^\w-]+", "_", one.label)[:_MAX_LABEL_LENGTH]
            folder.mkdir(exist_ok=True)
            save_marked(pixels.crop(one.box), folder / f"{frame}{number:03}-{label}.png", _MARK)
        self._counts.append(len(result.detections))

    def closing_lines(self) -> Iterator[str]:
        if count := sum(self._counts):
            yield f"Saved {count} {'crop' if count == 1 else 'crops'} in {self._folder}"


def _earlier_crops(folder: Path, originals: set[Path]) -> list[Path]:
    """Refuses a folder in which another file is named like a crop."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise invalid(f"--crops would overwrite {folder}; name another folder")
    crops = [path for path in folder.iterdir() if _CROP_NAME.fullmatch(path.name)]
    for path in crops:
        if path.resolve() in originals or mark_in(path) != _MARK:
            raise invalid(f"--crops would overwrite {path}; name another folder")
    return crops
