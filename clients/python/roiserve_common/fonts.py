"""Finds a font that has a caption's letters. Pillow's own has only ASCII."""

from __future__ import annotations

import shutil
import subprocess
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files

from PIL import ImageFont

_NO_LETTER = "\U0010fffd"  # every font draws its crossed box for this
_ANY_SIZE = 16


def font_runs(text: str, size: int) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """The text in pieces, each with its font. A letter that no font has is spelt as an escape."""
    # Roboto has the Latin, Greek and Cyrillic alphabets. Other scripts need a font of the system's.
    roboto = str(files("font_roboto") / "files" / "Roboto-Medium.ttf")
    lacking = [index for index, letter in enumerate(text) if not _has(roboto, letter)]
    if not lacking:
        return [(text, _font(roboto, size))]
    start, end = lacking[0], lacking[-1] + 1
    # Only the span that needs it gets the other font, since many have no digits.
    span, other = text[start:end], _system_font("".join(sorted(set(text[start:end]))))
    if other and all(_has(other, letter) for letter in span):
        runs = [(text[:start], roboto), (span, other), (text[end:], roboto)]
        return [(run, _font(path, size)) for run, path in runs if run]
    spelt = "".join(letter if _has(roboto, letter) else ascii(letter)[1:-1] for letter in text)
    return [(spelt, _font(roboto, size))]


@lru_cache(64)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@lru_cache(4096)
def _has(path: str, letter: str) -> bool:
    font = _font(path, _ANY_SIZE)
    return letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))


@lru_cache(256)
def _system_font(letters: str) -> str | None:
    if program := shutil.which("fc-match"):
        pattern = ":charset=" + " ".join(f"{ord(letter):x}" for letter in letters)
        with suppress(OSError, subprocess.SubprocessError):
            path = subprocess.check_output([program, "--format=%{file}", pattern], text=True)
            _font(path, _ANY_SIZE)  # which fails for one that has only bitmaps
            return path
    return None
