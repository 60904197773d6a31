"""The files that `detect --draw` writes."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, PngImagePlugin

from roiserve_client._cli import video
from roiserve_client._errors import invalid

MARK = "Drawn by roiserve detect"


def drawing_paths(sources: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """A different file in `folder` for each source. Only earlier drawings may be replaced."""
    originals = {source.resolve() for source in sources}
    source_of: dict[Path, Path] = {}
    last_copy: dict[str, int] = {}
    for source in sources:
        stem, suffix = "stdin" if str(source) == "-" else source.stem, _suffix_for(source)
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
    picture.save(path, quality=92, comment=MARK, pnginfo=text)


def _suffix_for(source: Path) -> str:
    if video.is_video(source):
        return ".mp4"
    return source.suffix if source.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"


def _comment_in(path: Path) -> str:
    if video.is_video(path):
        return video.comment_in(path)
    try:
        with Image.open(path) as image:
            comment = image.info.get("comment", "")
    except (OSError, ValueError, Image.DecompressionBombError):
        return ""
    return comment.decode(errors="replace") if isinstance(comment, bytes) else str(comment)
