"""Where each level of a pyramid lies in one mosaic, so that one convolution serves them all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from roiserve.core.images import Size
from roiserve.spec import DpmSpec

_MIN_CELLS = 5


class Region(NamedTuple):
    """Of one level's responses. Its first and last ones see nothing of the level."""

    top: int
    left: int
    height: int
    width: int


class Layout(NamedTuple):
    regions: dict[int, Region]
    """By level. 0 is the image at the model's cell size, and each next one is a step smaller."""
    size: Size


def root_levels(image: Size, spec: DpmSpec) -> range:
    """The smallest still has a few cells. A root's parts are an octave before it."""
    steps = spec.levels_an_octave
    last = math.floor(steps * math.log2(min(image) / (_MIN_CELLS * spec.cell_size)))
    return range(-steps if spec.extra_octave else 0, last + 1)


def lay_out(cells: dict[int, Size], gutter: Size) -> Layout:
    """`cells` is each level's, largest first. `gutter` is a filter's size, and surrounds each."""
    slots = [
        Size(size.height + gutter.height, size.width + gutter.width) for size in cells.values()
    ]
    widths = {slots[0].width + slot.width for slot in slots[: len(slots) // 3 + 1]}
    packings = (_pack(slots, width) for width in sorted(widths))
    corners, used = min(packings, key=lambda packing: packing[1].area)
    regions = {
        number: Region(*corner, slot.height + 1, slot.width + 1)
        for number, corner, slot in zip(cells, corners, slots, strict=True)
    }
    return Layout(regions, Size(used.height + gutter.height, used.width + gutter.width))


def _pack(slots: Sequence[Size], width: int) -> tuple[list[tuple[int, int]], Size]:
    """Each slot goes as high as it can, at the left edge or beside another."""
    filled, corners, edges = [0] * width, [], {0}
    for slot in slots:
        top, left = min(
            (max(filled[x : x + slot.width]), x) for x in edges if x + slot.width <= width
        )
        filled[left : left + slot.width] = [top + slot.height] * slot.width
        edges.add(left + slot.width)
        corners.append((top, left))
    return corners, Size(max(filled), max(edges))
