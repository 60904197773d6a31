"""Where each level of a pyramid lies in one mosaic, so that one convolution serves them all.

The parts' mosaic is the roots' at twice the scale: a part is then at a fixed offset from twice its
root's position, on every level.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roiserve.images.sizing import Size
from roiserve.models.spec import DpmSpec

REACH = 4
"""How many of its cells a part may move."""
ROWS_AT_ONCE = 8
"""Roots are scored in bands of this many rows."""
_LEAST_CELLS = 5


class Level(NamedTuple):
    number: int
    """0 is the image at the model's cell size, and each next one is a step smaller."""
    cells: Size
    top: int
    left: int


class Layout(NamedTuple):
    levels: list[Level]
    """Those that roots are placed on."""
    size: Size
    """In roots' cells."""


def overhang(spec: DpmSpec) -> Size:
    """How many cells a window may reach past a level's features."""
    return Size(*(side // 2 + 1 for side in spec.largest_window))


def level_numbers(image: Size, spec: DpmSpec) -> range:
    """Of the roots' levels. The smallest still has a few cells."""
    steps = spec.levels_an_octave
    last = math.floor(steps * math.log2(min(image) / (_LEAST_CELLS * spec.cell_size)))
    return range(-steps if spec.extra_octave else 0, last + 1)


def lay_out(cells: dict[int, Size], spec: DpmSpec) -> Layout:
    """`cells` is each level's, by number. Gutters keep a level's parts clear of its neighbours."""
    gutter = Size(*(side + REACH for side in overhang(spec)))
    slots = [Size(one.height + gutter.height, one.width + gutter.width) for one in cells.values()]
    widths = {slots[0].width + slot.width for slot in slots[: 2 * spec.levels_an_octave]}
    packings = (_packed(slots, width) for width in sorted(widths))
    corners, used = min(packings, key=lambda packing: packing[1].area)
    levels = [
        Level(number, size, top + gutter.height, left + gutter.width)
        for (number, size), (top, left) in zip(cells.items(), corners, strict=True)
    ]
    smallest = np.min([one.window for one in spec.components], axis=0)
    rows, columns = (np.add(used, gutter) + spec.largest_window - smallest).tolist()
    rows += -(rows - spec.largest_window[0] + 1) % ROWS_AT_ONCE
    return Layout(levels, Size(rows, columns))


def _packed(slots: Sequence[Size], width: int) -> tuple[list[tuple[int, int]], Size]:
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
