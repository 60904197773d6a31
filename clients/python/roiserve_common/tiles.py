"""Where the overlapping tiles of a large image lie. The server and the client cut alike."""

import math

MIN_TILE = 32
_MIN_OVERLAP = 0.2  # of a tile's side


def tile_shape(tile: int, model_input: tuple[int, int], image: tuple[int, int]) -> tuple[int, int]:
    """The input's height and width, scaled to a longer side of `tile`, and cut to the image's."""
    height, width = (max(1, round(side * tile / max(model_input))) for side in model_input)
    return min(height, image[0]), min(width, image[1])


def tile_starts(image_side: int, tile_side: int) -> list[int]:
    """Along one axis: evenly spaced, from the image's start to its end."""
    last = image_side - tile_side
    steps = math.ceil(last / (tile_side * (1 - _MIN_OVERLAP)))
    return [last * step // max(1, steps) for step in range(steps + 1)]
