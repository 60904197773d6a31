"""Saves images with a comment that marks them as ours, and says which source they are of."""

import hashlib
import os
import re
from pathlib import Path

from PIL import Image, PngImagePlugin

from roiserve_client._pages import Page
from roiserve_client.cli.sources import STDIN, Sources
from roiserve_common.files import atomic_write

_WITH_SOURCE = re.compile(r".*, from [0-9a-f]{16}")


def source_marks(sources: Sources, folder: Path, phrase: str) -> dict[Page, str]:
    """Each source's mark. It has a digest of its place, so a shared image gives away no path."""
    root = folder.resolve()

    def location(file: Path) -> str:
        if sources.camera:
            return sources.camera.name
        if file == STDIN or not file.is_file():
            return str(file)
        # Relative, so that the two can be moved together. A link is a source of its own.
        return os.path.relpath(file.parent.resolve() / file.name, root)

    def source_mark(source: Page) -> str:
        digest = hashlib.sha256(os.fsencode(f"{source.number} {location(source.file)}"))
        return f"{phrase}, from {digest.hexdigest()[:16]}"

    return {source: source_mark(source) for source in (*sources.images, *map(Page, sources.clips))}


def names_a_source(mark: str) -> bool:
    return bool(_WITH_SOURCE.fullmatch(mark))


def save_with_mark(image: Image.Image, path: Path, mark: str) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", mark)
    image.info.clear()  # a colour profile may be for other samples, such as CMYK
    kind = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    with atomic_write(path) as file:
        image.save(file, kind, quality=92, comment=mark, pnginfo=text)


def read_mark(path: Path) -> str:
    try:
        with Image.open(path) as image:
            comment = image.info.get("comment", "")
    except (OSError, ValueError, Image.DecompressionBombError):
        return ""
    return comment.decode(errors="replace") if isinstance(comment, bytes) else str(comment)
