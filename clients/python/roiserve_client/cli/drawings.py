"""The files that `detect --draw` writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from roiserve_client._drawing import draw
from roiserve_client._pages import Page
from roiserve_client.cli import video
from roiserve_client.cli.entries import Entry, Pixels
from roiserve_client.cli.output_paths import stable_paths
from roiserve_client.cli.provenance import read_mark, save_with_mark, source_marks
from roiserve_client.cli.sources import Sources
from roiserve_client.results import Result
from roiserve_common.errors import invalid

_PHRASE = "Drawn by roiserve detect"


class Drawings:
    """A different file in a folder for each image and clip. Each replaces only its own."""

    action = "draw it"

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder = folder
        self._marks = source_marks(sources, folder, _PHRASE)
        self._paths = _drawing_paths(sources, folder, self._marks)
        self.drawn: list[Path] = []
        folder.mkdir(parents=True, exist_ok=True)

    def path_for(self, source: Path, page: int | None = None) -> Path:
        return self._paths[Page(source, page)]

    def clip_writer(self, clip: Path) -> video.ClipWriter:
        return video.ClipWriter(self.path_for(clip), self._marks[Page(clip)])

    def save(self, entry: Entry, result: Result, pixels: Pixels) -> None:
        path = self.path_for(entry.source, entry.page)
        save_with_mark(
            draw(pixels.image, result), path, self._marks[Page(entry.source, entry.page)]
        )
        self.drawn.append(path)

    def summary_lines(self) -> Iterator[str]:
        if len(self.drawn) == 1:
            yield f"Drew {self.drawn[0]}"
        elif self.drawn:
            yield f"Drew {len(self.drawn)} files in {self._folder}"


def _drawing_paths(sources: Sources, folder: Path, marks: Mapping[Page, str]) -> dict[Page, Path]:
    suffixes = {image: _suffix_for(image.as_file) for image in sources.images}
    suffixes |= {Page(clip): ".mp4" for clip in sources.clips}
    originals = {file.resolve() for file in sources.files}
    paths = stable_paths(folder, suffixes, marks, _read_any_mark)
    for source, path in paths.items():
        own = marks[source], _PHRASE  # the first release's drawings name no source
        if path.resolve() in originals or (path.is_file() and _read_any_mark(path) not in own):
            raise invalid(f"--draw would overwrite {path}; name another folder")
    return paths


def _suffix_for(image: Path) -> str:
    return image.suffix if image.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"


def _read_any_mark(path: Path) -> str:
    if not path.is_file():
        return ""
    return video.read_comment(path) if path.suffix == ".mp4" else read_mark(path)
