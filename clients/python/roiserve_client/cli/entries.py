"""What `detect`'s sources hand to its outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from roiserve_client._images import ImageLike, as_image
from roiserve_client.cli.video import Frame
from roiserve_client.results import Result
from roiserve_common.errors import Error
from roiserve_common.geometry import Box


@dataclass(frozen=True)
class Entry:
    """The outcome for one image, page, frame or map."""

    source: Path
    outcome: Result | Error
    page: int | None = None
    frame: Frame | None = None
    url: str = ""
    """A camera's, with no password in it."""
    is_map: bool = False
    """Whether it was read in windows."""

    @property
    def source_name(self) -> str:
        return self.url or str(self.source)

    @property
    def location(self) -> str:
        """Where it is, for a message."""
        if self.frame:
            return f"{self.source_name}: frame {self.frame.number}"
        return f"{self.source}: page {self.page}" if self.page else self.source_name

    def fields(self) -> dict[str, Any]:
        """Its form in JSON. `dataclasses.asdict` would take longer than a small model does."""
        fields: dict[str, Any] = {"file": self.source_name}
        if self.page:
            fields["page"] = self.page
        if frame := self.frame:
            fields |= {"frame": frame.number, "seconds": round(frame.seconds, 6)}
        if isinstance(self.outcome, Error):
            return fields | {"error": str(self.outcome), "code": self.outcome.code.name}
        found = [vars(d) | {"mask": d.mask and d.mask.rle} for d in self.outcome.detections]
        result = vars(self.outcome) | {"detections": found}
        del result["page"]
        if result["points_per_pixel"] is None:
            del result["points_per_pixel"]
        return fields | result


class Output(Protocol):
    """A file that gathers every entry."""

    def add(self, entry: Entry) -> None:
        """Takes each entry, failed ones too, in order and from one thread."""

    def finish(self) -> None:
        """Writes the file. An interrupted run does not call it."""


class Pixels:
    """An entry's image, which is decoded only if an output needs it."""

    def __init__(
        self, image: ImageLike, bands: Sequence[int] = (), range: Sequence[float] = ()
    ) -> None:
        self.original, self._bands, self._range = image, bands, range
        self._image: Image.Image | None = None

    @property
    def image(self) -> Image.Image:
        """Upright RGB, in the frame of the boxes."""
        if self._image is None:  # Python 3.11's `cached_property` lets one thread in at a time
            self._image = as_image(self.original, False, bands=self._bands, range=self._range)
        return self._image

    def crop(self, box: Box) -> Image.Image:
        return self.image.crop(pixel_bounds(box, *self.image.size))


class ImageOutput(Protocol):
    """Files that are made of each entry's pixels."""

    action: str
    """What it does, to follow "cannot"."""

    def save(self, entry: Entry, result: Result, pixels: Pixels) -> None:
        """Any thread may call it, before the entry is recorded."""

    def summary_lines(self) -> Iterator[str]: ...


def pixel_bounds(box: Box, width: int, height: int) -> tuple[int, int, int, int]:
    """The edges of the whole pixels that a box touches, which are at least one."""
    x1, y1, x2, y2 = (round(edge, 2) for edge in box)  # a float's last digit must not add a row
    left, top = min(max(math.floor(x1), 0), width - 1), min(max(math.floor(y1), 0), height - 1)
    right, bottom = min(math.ceil(x2), width), min(math.ceil(y2), height)
    return left, top, max(right, left + 1), max(bottom, top + 1)
