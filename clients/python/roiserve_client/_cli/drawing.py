"""The files that `detect --draw` writes."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image, PngImagePlugin

from roiserve_client._cli import video
from roiserve_client._cli.entries import Entry, Pixels
from roiserve_client._cli.sources import STDIN, Sources
from roiserve_client._drawing import draw
from roiserve_client._errors import invalid
from roiserve_client._files import atomic_write
from roiserve_client._pages import Page
from roiserve_client._results import Result

MARK = "Drawn by roiserve detect"


class Drawings:
    """A different file in a folder for each image and clip. Only earlier drawings are replaced."""

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder = folder
        self._paths = _drawing_paths(sources, folder)
        self.drawn: list[Path] = []
        folder.mkdir(parents=True, exist_ok=True)

    def path_for(self, source: Path, page: int | None = None) -> Path:
        return self._paths[Page(source, page)]

    def save(self, entry: Entry, pixels: Pixels) -> None:
        if isinstance(entry.outcome, Result):
            path = self.path_for(entry.source, entry.page)
            save(draw(pixels.picture, entry.outcome), path)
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
    source_of: dict[Path, Page] = {}
    last_copy: dict[str, int] = {}
    for source, suffix in suffixes.items():
        stem = "stdin" if source.as_file == STDIN else source.as_file.stem
        path = folder / f"{stem}{suffix}"
        while path in source_of:
            last_copy[stem] = last_copy.get(stem, 1) + 1
            path = folder / f"{stem}-{last_copy[stem]}{suffix}"
        if path.resolve() in originals or (path.is_file() and _comment_in(path) != MARK):
            raise invalid(f"--draw would overwrite {path}; name another folder")
        source_of[path] = source
    return {source: path for path, source in source_of.items()}


def save(picture: Image.Image, path: Path) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", MARK)
    picture.info.clear()  # a colour profile may be for other samples, such as CMYK
    kind = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    with atomic_write(path) as file:
        picture.save(file, kind, quality=92, comment=MARK, pnginfo=text)


def _suffix_for(image: Path) -> str:
    return image.suffix if image.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"


def _comment_in(path: Path) -> str:
    if path.suffix == ".mp4":
        return video.comment_in(path)
    try:
        with Image.open(path) as image:
            comment = image.info.get("comment", "")
    except (OSError, ValueError, Image.DecompressionBombError):
        return ""
    return comment.decode(errors="replace") if isinstance(comment, bytes) else str(comment)
