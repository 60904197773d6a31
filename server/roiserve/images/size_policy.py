"""How large an image is when the model sees it."""

from dataclasses import dataclass
from math import ceil
from typing import ClassVar, Literal

from roiserve.core.errors import ImageError
from roiserve.core.images import Size

Resizing = Literal["roiserve", "torchvision", "detectron2", "mmdetection"]


@dataclass(frozen=True)
class SizePolicy:
    """A model's rule for resizing and padding. It looks at one image alone, never at a batch."""

    max_area_ratio: ClassVar[int] = 4
    """An image may wait for the engine with up to this many times the pixels of its resized form.

    At 4, its bytes take as much memory as the resized floats would.
    """

    short_side: int
    long_side: int
    canvas_step: int
    """Canvas sides are multiples of this. A coarser step gives fuller batches."""
    reduced_decoding: bool
    """Whether a large image may be shrunk by a whole factor while it is decoded."""
    resizing: Resizing = "roiserve"
    """Whose rounding and resampling to follow. A pixel's difference moves an imported model."""
    decodes_jpegs_on_device: bool = False
    """Whether the engine wants ordinary JPEGs as they came, to decode on its device."""

    @property
    def largest(self) -> Size:
        """The most that the model sees of a landscape image."""
        return Size(min(self.short_side, self.long_side), self.long_side)

    def resized(self, original: Size) -> Size:
        """The largest size of the same shape whose sides fit `short_side` and `long_side`."""
        scale = min(self.short_side / min(original), self.long_side / max(original))
        height, width = original.height * scale, original.width * scale
        if self.resizing == "roiserve":
            return Size(max(1, round(height)), max(1, round(width)))
        exact = [height, width]
        if self.resizing == "detectron2":  # in two steps, which can round a half the other way
            exact = [self.short_side / min(original) * side for side in original]
            exact[exact.index(min(exact))] = self.short_side
            exact = [side * min(1, self.long_side / max(exact)) for side in exact]
        half = 0 if self.resizing == "torchvision" else 0.5
        return Size(*(max(1, int(side + half)) for side in exact))

    def require_fits(self, original: Size) -> None:
        """Raises `ImageError` if the model cannot take an image or a tile of this size."""

    def canvas(self, resized: Size) -> Size:
        step = self.canvas_step
        return Size(ceil(resized.height / step) * step, ceil(resized.width / step) * step)

    def all_canvases(self) -> list[Size]:
        """Every canvas that an image can have. One side is always at its limit."""
        step, longest = self.canvas_step, self.long_side
        shortest = min(self.short_side, longest)
        wide = [Size(side, longest) for side in (*range(1, shortest, step), shortest)]
        squarish = [Size(shortest, side) for side in range(shortest, longest, step)]
        landscapes = {self.canvas(size) for size in wide + squarish}
        return sorted(landscapes | {Size(width, height) for height, width in landscapes})


@dataclass(frozen=True, kw_only=True)
class FixedSizePolicy(SizePolicy):
    """Every image goes on one canvas, stretched over it or else as large as fits."""

    size: Size
    stretches: bool

    @property
    def largest(self) -> Size:
        return self.size

    def resized(self, original: Size) -> Size:
        if self.stretches:
            return self.size
        height, width = self.size
        if width * original.height < height * original.width:
            return Size(max(1, original.height * width // original.width), width)
        return Size(height, max(1, original.width * height // original.height))

    def canvas(self, resized: Size) -> Size:
        return self.size

    def all_canvases(self) -> list[Size]:
        return [self.size]


class NativeSizePolicy(SizePolicy):
    """An image keeps its size, unless that is more than the sides allow."""

    max_area_ratio = 1  # the sides are large, so a surplus would fill the queue

    def resized(self, original: Size) -> Size:
        return min(original, super().resized(original), key=lambda size: size.area)


class UnresizedSizePolicy(NativeSizePolicy):
    """The same for an imported model, whose answers would not be its source's if it shrank one."""

    def require_fits(self, original: Size) -> None:
        if self.resized(original) != original:
            short_side, long_side = self.largest
            raise ImageError(
                f"this model does not resize, and takes up to {long_side} by {short_side} pixels, "
                f"but this has {original.width} by {original.height}. Ask for tiles of at "
                f"most {long_side} pixels, or raise the sides in the model's model.json."
            )

    def all_canvases(self) -> list[Size]:
        return []  # any size up to the limit, which is too many to list
