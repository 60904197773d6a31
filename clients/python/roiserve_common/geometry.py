"""A single box. `boxes` has the arithmetic on arrays of them."""

from typing import NamedTuple


class Box(NamedTuple):
    """Edges in pixels of the upright image, from its top left corner. The width is x2 - x1."""

    x1: float
    y1: float
    x2: float
    y2: float
