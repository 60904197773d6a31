"""Masks, as COCO's run lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from roiserve_common.polygons import Polygon, trace_polygons

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MORE, _SIGN, _BITS, _MAX_BITS = 32, 16, 5, 65


@dataclass(frozen=True)
class Mask:
    """An object's pixels in the upright image."""

    size: tuple[int, int]
    """The image's height and width."""
    counts: str = field(repr=False)
    """The run lengths, as COCO's compressed text."""

    @property
    def rle(self) -> dict[str, Any]:
        """The form that pycocotools and COCO's result files take."""
        return {"size": list(self.size), "counts": self.counts}

    def to_array(self) -> "NDArray[np.bool_]":
        """The mask as a bool array [height, width]. It needs NumPy."""
        import numpy as np

        runs = run_lengths(self)
        is_object: NDArray[np.bool_] = np.arange(len(runs)) % 2 == 1
        return is_object.repeat(runs).reshape(self.size, order="F")

    def polygons(self) -> list[Polygon]:
        """The mask's exact outlines: a polygon for each part whose pixels are joined by sides.

        A polygon is a list of rings, the outer one and then its holes. A ring is a list of (x, y)
        at the corners of pixels, and its first point is not repeated. On the image, an outer ring
        runs clockwise and a hole anticlockwise. No ring touches itself, so each polygon is valid
        by the OGC's rules.
        """
        return trace_polygons(run_lengths(self), height=self.size[0])


def run_lengths(mask: Mask) -> list[int]:
    """The lengths of the runs of background and of object in turn, column by column."""
    runs: list[int] = []
    number = shift = 0
    for character in mask.counts:
        bits = ord(character) - ord("0")
        number |= bits % _MORE << shift
        shift += _BITS
        if shift > _MAX_BITS:  # a longer number would take time by the square of its length
            raise ValueError("a run length is too long for any image")
        if not bits & _MORE:
            if bits & _SIGN:
                number -= 1 << shift
            # From the fourth on, a number is the difference from the last run but one.
            runs.append(number + runs[-2] if len(runs) > 2 else number)
            number = shift = 0
    return runs


def encode_mask(size: tuple[int, int], runs: Sequence[int]) -> Mask:
    """The inverse of `run_lengths`."""
    characters = []
    for index, run in enumerate(runs):
        number = run - runs[index - 2] if index > 2 else run
        while not -_SIGN <= number < _SIGN:
            characters.append(number % _MORE | _MORE)
            number >>= _BITS
        characters.append(number % _MORE)
    return Mask(size, "".join(chr(bits + ord("0")) for bits in characters))
