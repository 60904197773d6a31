"""The files that `detect --draw` writes."""

from collections.abc import Iterator
from pathlib import Path

from roiserve_client._cli import video
from roiserve_client._cli.entries import Entry, Pixels
from roiserve_client._cli.marks import mark_in, save_marked
from roiserve_client._cli.names import distinct_paths
from roiserve_client._cli.sources import Sources
from roiserve_client._drawing import draw
from roiserve_client._errors import invalid
from roiserve_client._pages import Page
from roiserve_client._results import Result

MARK = "Drawn by roiserve detect"


class Drawings:
    """A different file in a folder for each image and clip. Only earlier drawings are replaced."""

    action = "draw it"

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder = folder
        self._paths = _drawing_paths(sources, folder)
        self.drawn: list[Path] = []
        folder.mkdir(parents=True, exist_ok=True)

    def path_for(self, source: Path, page: int | None = None) -> Path:
        return self._paths[Page(source, page)]

    def save(self, entry: Entry, result: Result, pixels: Pixels) -> None:
        path = self.path_for(entry.source, entry.page)
        save_marked(draw(pixels.picture, result), path, MARK)
        self.drawn.append(path)

    def closing_lines(self) -> Iterator[str]:
        if len(self.drawn) == 1:
            yield f"Drew {self.drawn[0]}"
        elif self.drawn:
            yield f"Drew {len(self.drawn)} files in {self._folder}"


def _drawing_paths(sources: Sources, folder: Path) -> dict[Page, Path]:
    suffixes = {image: _suffix_for(image.as_file) for image in sources.images}
    suffixes |= {Page(clip): ".mp4" for clip in sources.clips}
    originals = {file.resolve() for file in sources.files}
    paths = distinct_paths(folder, suffixes)
    for path in paths.values():
        if path.resolve() in originals or (path.is_file() and _comment_in(path) != MARK):
            raise invalid(f"--draw would overwrite {path}; name another folder")
    return paths


def _suffix_for(image: Path) -> str:
    return image.suffix if image.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"


def _comment_in(path: Path) -> str:
    return video.comment_in(path) if path.suffix == ".mp4" else mark_in(path)
