"""What `detect`'s sources hand to its outputs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from PIL import Image

from roiserve_client._cli.video import Frame
from roiserve_client._errors import Error
from roiserve_client._images import ImageLike, as_picture
from roiserve_client._results import Result


@dataclass(frozen=True)
class Entry:
    """The outcome for one photo, page, frame or map."""

    source: Path
    outcome: Result | Error
    page: int | None = None
    frame: Frame | None = None

    @property
    def place(self) -> str:
        """Where it is, for a message."""
        if self.frame:
            return f"{self.source}: frame {self.frame.number}"
        return f"{self.source}: page {self.page}" if self.page else str(self.source)


class Output(Protocol):
    """A file that gathers every entry."""

    def add(self, entry: Entry) -> None:
        """Takes each entry, failed ones too, in order and from one thread."""

    def finish(self) -> None:
        """Writes the file. An interrupted run does not call it."""


class Pixels:
    """An entry's image, which is decoded only if an output needs it."""

    def __init__(self, image: ImageLike) -> None:
        self._image = image

    @cached_property
    def picture(self) -> Image.Image:
        """Upright RGB, in the frame of the boxes."""
        return as_picture(self._image, bgr=False)
