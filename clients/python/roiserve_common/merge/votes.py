"""Scores each object by a vote of the crops that could see it."""

import numpy as np

from roiserve_common.boxes import Array, area, intersection_area, sides_inside, sides_outside
from roiserve_common.merge.crops import WHOLE, CropDetections

CUT_VIEW_WEIGHT = 0.2
_LARGE_OBJECT = 0.4  # of the image's longer side: the whole image gives a full view of such a one


def vote(found: CropDetections, groups: list[list[int]], boxes: Array) -> Array:
    """Each object's score: the root mean square of the crops' scores, weighted by their views.

    A tile that must have seen the object, and found nothing, votes zero. The whole image abstains,
    since a model that is trained on tiles may never find anything in it.
    """
    rows = np.concatenate(groups)
    objects = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    finders = found.crop_ids[rows]
    weights = _view_weights(found, finders, boxes[objects])
    votes = np.bincount(objects, weights * found.scores[rows] ** 2)

    # A box is mostly empty if its object is slanted, but the object touches each of its sides.
    seen, tiles = found.tiles_under(boxes)
    is_witness = sides_inside(boxes[seen], found.crops[tiles]).any(1)
    has_found = np.isin(seen * len(found.crops) + tiles, objects * len(found.crops) + finders)
    denied, deniers = seen[is_witness & ~has_found], tiles[is_witness & ~has_found]
    denials = np.bincount(denied, _view_weights(found, deniers, boxes[denied]), len(groups))
    all_weights = np.bincount(objects, weights) + denials
    return np.asarray(np.sqrt(votes / all_weights.clip(min=1e-100)))


def whole_view_weights(found: CropDetections, boxes: Array) -> Array:
    """The whole image is shrunk, so it shows only large objects well."""
    shares = np.sqrt(area(boxes)) / (_LARGE_OBJECT * found.crops[WHOLE].max())
    return np.asarray(np.minimum(shares, 1) ** 4)


def _view_weights(found: CropDetections, viewers: Array, boxes: Array) -> Array:
    """[M]: how good a view each of M crops has of its box."""
    visible = intersection_area(boxes, found.crops[viewers]) / area(boxes)
    is_cut = sides_outside(boxes, found.interiors[viewers]).any(-1)
    in_tile = visible**4 * np.where(is_cut, CUT_VIEW_WEIGHT, 1)
    in_whole = whole_view_weights(found, boxes)
    in_whole[found.are_longer_than_a_tile(boxes)] = 1  # no other crop can show all of it
    return np.where(viewers == WHOLE, in_whole, in_tile)
