"""An object's mask as its annotation file gives it, and as COCO's RLE in the upright image."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from roiserve.core.images import Size
from roiserve_client import Mask
from roiserve_common.limits import MAX_PIXELS
from roiserve_common.masks import run_lengths

_MAX_OUTLINE_PIXELS = 2_000_000
_MIN_CORNERS = 3


class PolygonsWithHoles(NamedTuple):
    """Both are lists of COCO's polygons."""

    polygons: list[Any]
    holes: list[Any]


class Segmentation(NamedTuple):
    """A mask that has not been read yet, since only a model with masks needs it."""

    segmentation: Any
    """COCO's field: a list of polygons, or run lengths. Or else `PolygonsWithHoles`."""
    frame: Size
    """The size that the polygons' coordinates span."""
    orientation: Image.Transpose | None
    """What makes it upright, if the image was labelled on its side."""

    def rle(self, size: Size) -> dict[str, Any]:
        """The mask in an upright image of this size. Raises `ValueError` if it cannot be read."""
        stored = size if self.orientation is None else Size(size.width, size.height)
        try:
            if isinstance(self.segmentation, dict):
                rle = _validate_rle(self.segmentation, stored)
            elif isinstance(self.segmentation, PolygonsWithHoles):
                rle = _subtract(
                    *(_rasterise(part, self.frame, stored) for part in self.segmentation)
                )
            else:
                rle = _rasterise(self.segmentation, self.frame, stored)
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError(f"it is neither polygons nor run lengths ({error!r})") from None
        if self.orientation is None and tuple(rle["size"]) == size:
            return rle
        image = Image.fromarray(coco_masks.decode(rle))
        image = image.resize(stored[::-1], Image.Resampling.NEAREST)
        upright = image if self.orientation is None else image.transpose(self.orientation)
        return dict(coco_masks.encode(np.asfortranarray(upright)))

    def runs(self, size: Size) -> list[int]:
        """The lengths of the runs of background and of object in turn, column by column."""
        return run_lengths(Mask(size, self.rle(size)["counts"].decode()))


def segmentation_box(segmentation: Any) -> list[float]:
    """The box around COCO's polygons or run lengths. It is NaN if they cannot be read."""
    try:
        if isinstance(segmentation, dict):
            rle = _validate_rle(segmentation, Size(*map(int, segmentation["size"])))
            x, y, width, height = coco_masks.toBbox(rle).tolist()
            return [x, y, x + width, y + height]
        corners = np.concatenate(
            [np.array(polygon, float).reshape(-1, 2) for polygon in segmentation]
        )
        return [*corners.min(0).tolist(), *corners.max(0).tolist()]
    except (ValueError, LookupError, TypeError, ArithmeticError):
        return [math.nan] * 4


def _subtract(mask: dict[str, Any], holes: dict[str, Any]) -> dict[str, Any]:
    size = Size(*mask["size"])
    runs = run_lengths(Mask(size, holes["counts"].decode()))
    inverted = [0, *runs] if runs[0] else runs[1:]
    around_holes = coco_masks.frPyObjects({"size": size, "counts": inverted}, *size)
    return dict(coco_masks.merge([mask, around_holes], intersect=True))


def _validate_rle(rle: dict[str, Any], image: Size) -> dict[str, Any]:
    """COCO's library trusts run lengths, and would write past its arrays for wrong ones."""
    size, counts = Size(*map(int, rle["size"])), rle["counts"]
    if not (size.has_same_aspect_ratio(image) and min(size) > 0 and size.area <= MAX_PIXELS):
        raise ValueError(f"it is {size.width}x{size.height}, which is not the photo's shape")
    runs = run_lengths(Mask(size, counts)) if isinstance(counts, str) else list(map(int, counts))
    if sum(runs) != size.area or min(runs) < 0:
        raise ValueError("its run lengths do not add up to its size")
    compressed: dict[str, Any] = coco_masks.frPyObjects({"size": size, "counts": runs}, *size)
    return compressed


def _rasterise(polygons: list[Any], frame: Size, image: Size) -> dict[str, Any]:
    sides = np.array(image[::-1])
    scaled, length = [], 0.0
    for polygon in polygons:
        corners = np.array(polygon, np.float64).reshape(-1, 2) * (sides / frame[::-1])
        if not (np.abs(corners) < 4 * sides).all():  # NaN fails this too
            raise ValueError("a polygon's corner is far outside the photo")
        length += np.abs(corners - np.roll(corners, 1, axis=0)).sum()
        if length > _MAX_OUTLINE_PIXELS:  # COCO's library takes memory for each of them
            raise ValueError(f"its outline is more than {_MAX_OUTLINE_PIXELS:,} pixels long")
        if len(corners) >= _MIN_CORNERS:
            scaled.append(corners.ravel().tolist())
    if not scaled:
        raise ValueError("it has no polygon of three corners or more")
    rle: dict[str, Any] = coco_masks.merge(coco_masks.frPyObjects(scaled, *image))
    return rle
