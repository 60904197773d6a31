"""Merges what a model found in overlapping tiles, and in the whole image, into one result.

Suppression across all the boxes cannot do this. A tile's edge cuts objects, and a fragment neither
overlaps its object enough to be removed, nor can be told from a small object in front of a large
one. So the merge has three steps:

1. Match. Two pieces' boxes are compared only inside the region that both pieces see, where a
   fragment and its object look alike. Two boxes from one piece are never joined, since the model
   has already told them apart.
2. Choose each object's box: one that no edge has cut, or else its fragments stitched together.
3. Score it by a vote of all the pieces, each by how good a view of it it had.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roiserve.core.boxes import area, clipped, extent, iou, shared_area, sides_outside
from roiserve.core.images import Crop, Size
from roiserve.core.instances import Instances
from roiserve.service.stitching import stitch

_Array = NDArray[Any]
_WHOLE = 0  # the first piece
_EDGE_MARGIN = 0.025  # of a tile's side: a box that ends this near to an edge may go on beyond it
_WIDE_EDGE_MARGIN = 0.15  # the same, where the whole image shows that the object does go on
_MIN_IOU = 0.4
_MIN_FRAGMENT_SCORE = 0.3  # as a share of the best fragment's, to be stitched
_CUT_VIEW_WEIGHT = 0.2
_LARGE_OBJECT = 0.4  # of the image's longer side: the whole image gives a full view of such a one


@dataclass(frozen=True)
class _Pieces:
    """P pieces of an image, and the N boxes that they hold, all in the frame of that image."""

    size: Size
    crops: _Array
    """[P, 4]"""
    interiors: _Array
    """[P, 4]: each crop, less a margin at those edges where it may cut an object."""
    found: Instances
    owners: _Array
    """[N]: the piece that found each box, in ascending order."""
    cut_sides: _Array
    """bool [N, 4]: the sides of each box that reach such an edge."""

    @property
    def is_cut(self) -> _Array:
        return np.asarray(self.cut_sides.any(1))


def merge(by_piece: Mapping[Crop, Instances], size: Size) -> Instances:
    """One row for each object, best score first, in the frame of the whole image.

    The first piece is the whole image, and the tiles follow row by row. Each result is in the
    frame of its own crop.
    """
    crops = np.array(list(by_piece), np.float32)
    parts = [found.shifted(crop.x1, crop.y1) for crop, found in by_piece.items()]
    found = Instances.concatenate(parts)
    if not found:
        return found
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    interiors = _interiors(crops, size)
    cut_sides = sides_outside(found.boxes, interiors[owners])
    pieces = _Pieces(size, crops, interiors, found, owners, cut_sides)

    groups = _group(pieces, _matches(pieces))
    pieces = _with_long_objects_cut(pieces, groups)
    objects = _choose_boxes(pieces, groups)
    objects = replace(objects, scores=_vote(pieces, groups, objects.boxes))
    return objects[np.argsort(-objects.scores, kind="stable")]


def _interiors(crops: _Array, size: Size, margin: float = _EDGE_MARGIN) -> _Array:
    margins = margin * (crops[:, 2:] - crops[:, :2])
    starts = np.where(crops[:, :2] > 0, crops[:, :2] + margins, -np.inf)
    ends = np.where(crops[:, 2:] < size[::-1], crops[:, 2:] - margins, np.inf)
    return np.concatenate([starts, ends], axis=1)


def _matches(pieces: _Pieces) -> list[list[int]]:
    """The pairs of rows that may be one object, likeliest first."""
    found = pieces.found
    all_pairs, likelihoods = [], []
    for shared, rows, other_rows in _overlaps(pieces):
        seen, other_seen = (clipped(found.boxes[own], shared) for own in (rows, other_rows))
        ious = iou(seen[:, None], other_seen)
        is_same_class = found.class_ids[rows, None] == found.class_ids[other_rows]
        left, right = np.nonzero(is_same_class & (ious >= _MIN_IOU))
        pairs = np.stack([rows[left], other_rows[right]], axis=1)
        all_pairs.append(pairs)
        likelihoods.append(ious[left, right] * np.sqrt(found.scores[pairs].prod(1)))
    order = np.argsort(-np.concatenate(likelihoods), kind="stable")
    matches: list[list[int]] = np.concatenate(all_pairs)[order].tolist()
    return matches


def _overlaps(pieces: _Pieces) -> Iterator[tuple[_Array, _Array, _Array]]:
    """For each two pieces that overlap: their shared region, and each one's rows that reach it."""
    crops = pieces.crops
    starts = np.searchsorted(pieces.owners, np.arange(len(crops) + 1))

    def rows_in(region: _Array, piece: int) -> _Array:
        rows = np.arange(starts[piece], starts[piece + 1])
        return rows[shared_area(pieces.found.boxes[rows], region) > 0]

    for piece, crop in enumerate(crops):
        for other in np.flatnonzero(shared_area(crops[:piece], crop) > 0).tolist():
            shared = clipped(crop, crops[other])
            yield shared, rows_in(shared, piece), rows_in(shared, other)


def _group(pieces: _Pieces, matches: list[list[int]]) -> list[list[int]]:
    """Joins matching rows into objects, each with at most one row from any piece."""
    boxes, is_cut = pieces.found.boxes, pieces.is_cut.tolist()

    def are_two_objects(*groups: dict[int, int]) -> bool:
        """Two neighbours in a crowd may both match one fragment."""
        own, other = ([row for row in one.values() if not is_cut[row]] for one in groups)
        return bool(own and other and iou(boxes[own[0]], boxes[other[0]]) < _MIN_IOU)

    group_of = [{piece: row} for row, piece in enumerate(pieces.owners.tolist())]
    for row, other_row in matches:
        larger, smaller = sorted((group_of[row], group_of[other_row]), key=len, reverse=True)
        if larger.keys().isdisjoint(smaller) and not are_two_objects(larger, smaller):
            larger.update(smaller)
            for member in smaller.values():
                group_of[member] = larger
    distinct = {id(group): group for group in group_of}
    return [list(group.values()) for group in distinct.values()]


def _with_long_objects_cut(pieces: _Pieces, groups: list[list[int]]) -> _Pieces:
    """Marks more fragments as cut: a model's box for one may stop well short of the tile's edge."""
    boxes, cut_sides = pieces.found.boxes, pieces.cut_sides.copy()
    interiors = _interiors(pieces.crops, pieces.size, _WIDE_EDGE_MARGIN)
    is_long_in_whole = (pieces.owners == _WHOLE) & _is_longer_than_a_tile(pieces, boxes)
    for group in groups:
        first, *rest = sorted(group)  # the whole image's rows come first
        if is_long_in_whole[first] and rest:
            tiles = pieces.owners[rest]
            goes_on = sides_outside(boxes[first], pieces.crops[tiles])
            cut_sides[rest] |= goes_on & sides_outside(boxes[rest], interiors[tiles])
    return replace(pieces, cut_sides=cut_sides)


def _is_longer_than_a_tile(pieces: _Pieces, boxes: _Array) -> _Array:
    tile = pieces.crops[-1]
    return np.asarray((boxes[:, 2:] - boxes[:, :2] > tile[2:] - tile[:2]).any(1))


def _choose_boxes(pieces: _Pieces, groups: list[list[int]]) -> Instances:
    """Each object's most trusted row, or its fragments stitched, if they are trusted more."""
    found, is_cut = pieces.found, pieces.is_cut
    views = np.where(is_cut, _CUT_VIEW_WEIGHT**2, 1.0)
    views = np.where(pieces.owners == _WHOLE, _whole_view_weights(found.boxes, pieces.size), views)
    trust = (views * found.scores**2).tolist()

    best_rows = [max(group, key=trust.__getitem__) for group in groups]
    objects = found[np.array(best_rows)]
    for index, group in enumerate(groups):
        fragments = [row for row in group if is_cut[row]]
        if len(fragments) < 2:
            continue
        rows, stitched_trust = _to_stitch(pieces, np.array(fragments))
        if is_cut[best_rows[index]] or stitched_trust > trust[best_rows[index]]:
            objects.boxes[index], extras = stitch(found[rows])
            for name, values in extras.items():
                objects.extras[name][index] = values
    return objects


def _to_stitch(pieces: _Pieces, fragments: _Array) -> tuple[_Array, float]:
    """The fragments that are worth stitching, and how far to trust the box around them."""
    scores = pieces.found.scores[fragments]
    rows = fragments[scores >= _MIN_FRAGMENT_SCORE * scores.max()]
    boxes = pieces.found.boxes[rows]
    is_still_cut = (pieces.cut_sides[rows] & (boxes == extent(boxes))).any()
    view = _CUT_VIEW_WEIGHT**2 if is_still_cut else 1.0
    return rows, view * float(pieces.found.scores[rows].mean()) ** 2


def _vote(pieces: _Pieces, groups: list[list[int]], boxes: _Array) -> _Array:
    """Each object's score: the root mean square of the pieces' scores, weighted by their views.

    A tile that saw the place and found nothing there votes zero. The whole image abstains, since
    a model that is trained on tiles may never find anything in it.
    """
    rows = np.concatenate(groups)
    objects = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    weights = _view_weights(pieces, pieces.owners[rows], boxes[objects])
    votes = np.bincount(objects, weights * pieces.found.scores[rows] ** 2)

    all_weights = np.bincount(objects, weights * (pieces.owners[rows] == _WHOLE))
    tiles = list(enumerate(pieces.crops.tolist()))[1:]
    for (top, bottom), band in groupby(tiles, key=lambda tile: tile[1][1::2]):
        in_band = np.flatnonzero((boxes[:, 3] > top) & (boxes[:, 1] < bottom))
        for piece, _ in band:
            all_weights[in_band] += _view_weights(pieces, piece, boxes[in_band])
    return np.asarray(np.sqrt(votes / all_weights.clip(min=1e-30)), np.float32)


def _view_weights(pieces: _Pieces, piece: _Array | int, boxes: _Array) -> _Array:
    """[M]: how good a view one piece, or each of [M], has of boxes [M, 4]."""
    visible = shared_area(boxes, pieces.crops[piece]) / area(boxes)
    is_cut = sides_outside(boxes, pieces.interiors[piece]).any(-1)
    in_tile = visible.astype(np.float64) ** 4 * np.where(is_cut, _CUT_VIEW_WEIGHT, 1)
    in_whole = _whole_view_weights(boxes, pieces.size)
    in_whole[_is_longer_than_a_tile(pieces, boxes)] = 1  # no other piece can show all of it
    return np.where(piece == _WHOLE, in_whole, in_tile)


def _whole_view_weights(boxes: _Array, size: Size) -> _Array:
    """The whole image is shrunk, so it shows only large objects well."""
    shares = np.sqrt(area(boxes), dtype=np.float64) / (_LARGE_OBJECT * max(size))
    return np.asarray(np.minimum(shares, 1) ** 4)
