"""Scores each object by a vote of the pieces that could see it."""

import numpy as np

from roiserve_common.boxes import Array, area, intersection_area, sides_inside, sides_outside
from roiserve_common.merge.pieces import WHOLE, Pieces

CUT_VIEW_WEIGHT = 0.2
_LARGE_OBJECT = 0.4  # of the image's longer side: the whole image gives a full view of such a one


def vote(pieces: Pieces, groups: list[list[int]], boxes: Array) -> Array:
    """Each object's score: the root mean square of the pieces' scores, weighted by their views.

    A tile that must have seen the object, and found nothing, votes zero. The whole image abstains,
    since a model that is trained on tiles may never find anything in it.
    """
    rows = np.concatenate(groups)
    objects = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    finders = pieces.owners[rows]
    weights = _view_weights(pieces, finders, boxes[objects])
    votes = np.bincount(objects, weights * pieces.scores[rows] ** 2)

    # A box is mostly empty if its object is slanted, but the object touches each of its sides.
    seen, tiles = pieces.tiles_under(boxes)
    is_witness = sides_inside(boxes[seen], pieces.crops[tiles]).any(1)
    has_found = np.isin(seen * len(pieces.crops) + tiles, objects * len(pieces.crops) + finders)
    denied, deniers = seen[is_witness & ~has_found], tiles[is_witness & ~has_found]
    denials = np.bincount(denied, _view_weights(pieces, deniers, boxes[denied]), len(groups))
    all_weights = np.bincount(objects, weights) + denials
    return np.asarray(np.sqrt(votes / all_weights.clip(min=1e-100)))


def whole_view_weights(pieces: Pieces, boxes: Array) -> Array:
    """The whole image is shrunk, so it shows only large objects well."""
    shares = np.sqrt(area(boxes)) / (_LARGE_OBJECT * pieces.crops[WHOLE].max())
    return np.asarray(np.minimum(shares, 1) ** 4)


def _view_weights(pieces: Pieces, viewers: Array, boxes: Array) -> Array:
    """[M]: how good a view each of M pieces has of its box."""
    visible = intersection_area(boxes, pieces.crops[viewers]) / area(boxes)
    is_cut = sides_outside(boxes, pieces.interiors[viewers]).any(-1)
    in_tile = visible**4 * np.where(is_cut, CUT_VIEW_WEIGHT, 1)
    in_whole = whole_view_weights(pieces, boxes)
    in_whole[pieces.are_longer_than_a_tile(boxes)] = 1  # no other piece can show all of it
    return np.where(viewers == WHOLE, in_whole, in_tile)
