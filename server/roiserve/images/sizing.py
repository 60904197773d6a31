"""How large an image is when the model sees it."""

from dataclasses import dataclass
from typing import NamedTuple


class Size(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class Sizing:
    """A model's rule for resizing and padding. It looks at one image alone, never at a batch."""

    short_side: int
    long_side: int
    canvas_step: int
    """Canvas sides are multiples of this. A coarser step gives fuller batches."""
    reduced_decoding: bool
    """Whether a large image may be shrunk by a whole factor while it is decoded."""

    def resized(self, original: Size) -> Size:
        """The largest size of the same shape whose sides fit `short_side` and `long_side`."""
        scale = min(self.short_side / min(original), self.long_side / max(original))
        return Size(*(max(1, round(side * scale)) for side in original))

    def canvas(self, resized: Size) -> Size:
        return Size(*(-(-side // self.canvas_step) * self.canvas_step for side in resized))
