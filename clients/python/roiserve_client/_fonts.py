"""Finds a font that has a caption's letters. Pillow's own has only ASCII."""

import shutil
import subprocess
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files

from PIL import ImageFont

_NO_LETTER = "\U0010fffd"  # every font draws its crossed box for this
_ANY_SIZE = 16


def font_for(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text to draw, and its font. A letter that no font here has is spelt as an escape."""
    # Roboto has the Latin, Greek and Cyrillic alphabets. Other scripts need a font of the system's.
    roboto = str(files("font_roboto") / "files" / "Roboto-Medium.ttf")
    letters = "".join(sorted({letter for letter in text if not _has(roboto, letter)}))
    if not letters:
        return text, _font(roboto, size)
    if (other := _system_font(letters)) and all(_has(other, letter) for letter in text):
        return text, _font(other, size)
    spelt = "".join(ascii(letter)[1:-1] if letter in letters else letter for letter in text)
    return spelt, _font(roboto, size)


@lru_cache(64)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@lru_cache(4096)
def _has(path: str, letter: str) -> bool:
    font = _font(path, _ANY_SIZE)
    return letter.isascii() or bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))


@lru_cache(256)
def _system_font(letters: str) -> str | None:
    if program := shutil.which("fc-match"):
        pattern = ":charset=" + " ".join(f"{ord(letter):x}" for letter in letters)
        with suppress(OSError, subprocess.SubprocessError):
            path = subprocess.check_output([program, "--format=%{file}", pattern], text=True)
            _font(path, _ANY_SIZE)  # which fails for one that has only bitmaps
            return path
    return None
