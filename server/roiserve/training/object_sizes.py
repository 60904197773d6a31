"""Tells the user how large the labelled objects are when the model sees them."""

import logging
from collections.abc import Sequence

import numpy as np

from roiserve.core.errors import RequestError
from roiserve.core.images import Size
from roiserve.images.size_policy import SizePolicy
from roiserve.images.tiles import MIN_TILE, inference_crops, tile_grid
from roiserve.spec import TrainedSpec
from roiserve.training.datasets import LabelledImage

_log = logging.getLogger(__name__)
# The side of a square with the box's area. A cell of the feature map is 16 pixels across.
_MIN_SIDE, _GOOD_SIDE = 24, 40
_MAX_ENLARGEMENT = 2  # beyond this, tiles cost less, since most of the empty ones are left out
_STEP = 32


def report_object_sizes(images: Sequence[LabelledImage], spec: TrainedSpec) -> None:
    """Logs the sizes at the model's input. If they are too small, it names a flag that helps."""
    sizing, in_images, at_input = spec.preprocessing.sizing, [], []
    for image in images:
        crop_size = tile_grid(image.size, spec.tile, sizing)[0].size if spec.tile else image.size
        boxes = image.boxes[~image.crowd]
        sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
        in_images.append(sides)
        at_input.append(sides * sizing.resized(crop_size).width / crop_size.width)
    tenth, median = np.quantile(np.concatenate(at_input), [0.1, 0.5])
    _log.info(
        "At the input of %d by %d, the median object is %.0f pixels across, and a tenth are "
        "under %.0f",
        *(sizing.long_side, sizing.short_side, median, tenth),
    )
    if median >= _MIN_SIDE:
        return
    if not spec.tile and _GOOD_SIDE / median <= _MAX_ENLARGEMENT:
        flag = f"--size {_round_to_step(sizing.long_side * _GOOD_SIDE / median)}"
    else:
        shrinking = min(1, np.median(np.concatenate(in_images)) / _GOOD_SIDE)
        tile = max(MIN_TILE, _round_to_step(sizing.long_side * shrinking))
        while not _can_tile({image.size for image in images}, tile, sizing):
            tile += _STEP
        flag = f"--tile {tile}"
    _log.warning("warning: objects under %d pixels are often missed. Try %s.", _MIN_SIDE, flag)


def _can_tile(sizes: set[Size], tile: int, sizing: SizePolicy) -> bool:
    try:
        for size in sizes:
            inference_crops(size, tile, sizing)
    except RequestError:  # too many tiles
        return False
    return True


def _round_to_step(pixels: float) -> int:
    return round(pixels / _STEP) * _STEP
