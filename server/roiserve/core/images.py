"""Images as plain data: as a caller sends them, and as an engine takes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Size(NamedTuple):
    """An image's size in pixels. The height comes first, as in an array and unlike in Pillow."""

    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    def has_same_aspect_ratio(self, other: "Size") -> bool:
        """Whether the two have the same proportions, to within 1%."""
        return math.isclose(self.width * other.height, self.height * other.width, rel_tol=0.01)


class Crop(NamedTuple):
    """A rectangle of whole pixels in an upright image. It ends just before x2 and y2."""

    x1: int
    y1: int
    x2: int
    y2: int

    @classmethod
    def whole(cls, image: Size) -> "Crop":
        return cls(0, 0, image.width, image.height)

    @property
    def size(self) -> Size:
        return Size(self.y2 - self.y1, self.x2 - self.x1)


class RawImage(NamedTuple):
    """An image that was sent as pixels, and not as a file."""

    data: bytes
    """Rows from the top, three bytes a pixel, with no padding."""
    size: Size
    bgr: bool = False


ImageSource = bytes | RawImage
"""An image file's bytes, or raw pixels."""


class DecodeOptions(NamedTuple):
    """Which of a file's samples make the image, and how they become 8-bit RGB."""

    page: int | None = None
    """From 1. None means that the file must have only one."""
    bands: tuple[int, ...] = ()
    """Those to show as red, green and blue, or one as grey, from 1. Empty means its own colours."""
    range: tuple[float, float] | None = None
    """The values of black and white. None means those that suit the image."""

    @classmethod
    def from_model(cls, bands: Sequence[int], range: Sequence[float]) -> "DecodeOptions":
        """From a listed model's fields, either of which may be empty."""
        return cls(None, tuple(bands), (range[0], range[1]) if range else None)

    def with_defaults(self, defaults: "DecodeOptions") -> "DecodeOptions":
        """With a model's bands and range, where these have none."""
        return DecodeOptions(self.page, self.bands or defaults.bands, self.range or defaults.range)


DEFAULT_DECODE_OPTIONS = DecodeOptions()


class RowLimit(NamedTuple):
    """Which of an image's objects need their masks and keypoints. An engine may skip the rest."""

    min_score: float = 1e-30
    """The default leaves out only the padding, whose score is zero."""
    max_rows: float = 1e9


@dataclass(frozen=True)
class DecodedImage:
    """An image that is ready for an engine."""

    pixels: NDArray[np.uint8] | NDArray[np.float32]
    """Upright RGB from 0 to 255, [height, width, 3]. It may be resized, partly or all the way.

    With one dimension, it is a JPEG file that the engine is to decode.
    """
    original: Size
    """The upright image's size: the frame of the boxes that the caller gets."""
    resized: Size
    """The size at which the model sees it."""
    canvas: Size
    """The size that it is padded to. A batch's images share one."""
    class_mask: NDArray[np.bool_] | None = None
    """[classes]: which to look for. None means all."""
    row_limit: RowLimit = RowLimit()  # noqa: RUF009 - it is immutable

    @property
    def is_encoded(self) -> bool:
        return self.pixels.ndim == 1
