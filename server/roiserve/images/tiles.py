"""Cuts a large image into overlapping tiles, so that a model sees small objects at a good size."""

import math

from roiserve.core.errors import RequestError
from roiserve.core.images import Crop, Size
from roiserve.images.sizing import Sizing

MIN_TILE, MAX_TILE = 32, 1_000_000
MAX_TILES = 2000
_MIN_OVERLAP = 0.2  # of a tile's side


def tiles_of(image: Size, tile: int, sizing: Sizing) -> list[Crop]:
    """The tiles that cover an image, row by row, or raises `RequestError` if they are too many.

    They are evenly spaced, and have the shape of the model's input with a longer side of `tile`
    pixels. An image that fits in one is its own only tile.
    """
    height, width = _tile_size(image, tile, sizing)
    rows, columns = _count(image.height, height), _count(image.width, width)
    if rows * columns > MAX_TILES:
        raise RequestError(
            f"tile={tile} cuts a {image.width} by {image.height} image into {rows * columns:,} "
            f"tiles, and the limit is {MAX_TILES:,}. Ask for larger tiles."
        )
    return [
        Crop(x, y, x + width, y + height)
        for y in _starts(image.height - height, rows)
        for x in _starts(image.width - width, columns)
    ]


def pieces_of(image: Size, tile: int, sizing: Sizing) -> list[Crop]:
    """All that a model is shown of an image: the whole, for large objects, and then any tiles."""
    tiles = tiles_of(image, tile, sizing)
    return tiles if len(tiles) == 1 else [Crop.all_of(image), *tiles]


def _tile_size(image: Size, tile: int, sizing: Sizing) -> Size:
    shape = sizing.largest
    turned = Size(shape.width, shape.height)
    if image.height > image.width and sizing.resized(turned) == turned:
        shape = turned
    height, width = (max(1, round(side * tile / max(shape))) for side in shape)
    return Size(min(height, image.height), min(width, image.width))


def _count(image_side: int, tile_side: int) -> int:
    return 1 + math.ceil((image_side - tile_side) / (tile_side * (1 - _MIN_OVERLAP)))


def _starts(last: int, count: int) -> list[int]:
    return [last * index // max(1, count - 1) for index in range(count)]
