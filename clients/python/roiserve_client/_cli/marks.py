"""Saves pictures with a comment that marks them as ours, since only those may be replaced."""

from pathlib import Path

from PIL import Image, PngImagePlugin

from roiserve_client._files import atomic_write


def save_marked(picture: Image.Image, path: Path, mark: str) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", mark)
    picture.info.clear()  # a colour profile may be for other samples, such as CMYK
    kind = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    with atomic_write(path) as file:
        picture.save(file, kind, quality=92, comment=mark, pnginfo=text)


def mark_in(path: Path) -> str:
    try:
        with Image.open(path) as image:
            comment = image.info.get("comment", "")
    except (OSError, ValueError, Image.DecompressionBombError):
        return ""
    return comment.decode(errors="replace") if isinstance(comment, bytes) else str(comment)
