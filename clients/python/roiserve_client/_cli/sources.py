"""Sorts `detect`'s arguments by the kind of source, since each kind is read in its own way."""

import sys
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

from roiserve_client._cli import video
from roiserve_client._folders import find_photos
from roiserve_client._pages import Page

STDIN = Path("-")


@dataclass
class Sources:
    files: list[Path]
    """Those of every kind."""
    stdin: bytes = b""
    stills: list[Page] = field(default_factory=list)
    """Photos and pages, which take one call each."""
    clips: list[Path] = field(default_factory=list)

    @property
    def images(self) -> list[Page]:
        """All that get a single entry."""
        return self.stills


def find_sources(given: Namespace) -> Sources:
    found = ([path] if path == STDIN else find_photos(path, given.draw) for path in given.paths)
    sources = Sources(list(dict.fromkeys(file for some in found for file in some)))
    if STDIN in sources.files:
        sources.stdin = sys.stdin.buffer.read()
    for file in sources.files:
        if video.is_video(file):
            video.require_av()
            sources.clips.append(file)
        else:
            sources.stills.append(Page(file))
    return sources
