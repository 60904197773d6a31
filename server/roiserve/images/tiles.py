"""Cuts a large image into overlapping tiles, so that a model sees small objects at a good size."""

from roiserve.core.errors import RequestError
from roiserve.core.images import Crop, Size
from roiserve.images.size_policy import SizePolicy
from roiserve_common.tiles import MIN_TILE as MIN_TILE
from roiserve_common.tiles import tile_shape, tile_starts

MAX_TILE = 1_000_000
MAX_TILES = 2000


def tile_grid(image: Size, tile: int, sizing: SizePolicy) -> list[Crop]:
    """The tiles that cover an image, row by row, or raises `RequestError` if they are too many.

    They are evenly spaced, and have the shape of the model's input with a longer side of `tile`
    pixels. An image that fits in one is its own only tile.
    """
    height, width = _tile_size(image, tile, sizing)
    sizing.require_fits(Size(height, width))
    tops, lefts = tile_starts(image.height, height), tile_starts(image.width, width)
    if (count := len(tops) * len(lefts)) > MAX_TILES:
        raise RequestError(
            f"tile={tile} cuts a {image.width} by {image.height} image into {count:,} "
            f"tiles, and the limit is {MAX_TILES:,}. Ask for larger tiles."
        )
    return [Crop(x, y, x + width, y + height) for y in tops for x in lefts]


def inference_crops(image: Size, tile: int, sizing: SizePolicy) -> list[Crop]:
    """All that a model is shown of an image: the whole, for large objects, and then any tiles."""
    tiles = tile_grid(image, tile, sizing)
    return tiles if len(tiles) == 1 else [Crop.whole(image), *tiles]


def _tile_size(image: Size, tile: int, sizing: SizePolicy) -> Size:
    shape = sizing.largest
    portrait = Size(shape.width, shape.height)
    if image.height > image.width and sizing.resized(portrait) == portrait:
        shape = portrait
    return Size(*tile_shape(tile, shape, image))
