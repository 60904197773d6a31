"""Chooses each object's box, from its boxes in several pieces."""

import numpy as np

from roiserve_common.boxes import Array, extent, sides_outside
from roiserve_common.merge.pieces import WHOLE, Pieces
from roiserve_common.merge.votes import CUT_VIEW_WEIGHT, whole_view_weights

_WIDE_EDGE_MARGIN = 0.15  # of a tile's side, where the whole image shows that an object goes on
_MIN_FRAGMENT_SCORE = 0.3  # as a share of the best fragment's, to be stitched
_STITCHED_VIEW = 2.0  # several tiles agree on such a box


def choose_boxes(pieces: Pieces, groups: list[list[int]]) -> tuple[Array, list[list[int]]]:
    """Boxes [M, 4] and their rows: each group's most trusted, or its fragments stitched."""
    cut_sides = _cut_sides(pieces, groups)
    is_cut = np.asarray(cut_sides.any(1))
    views = np.where(is_cut, CUT_VIEW_WEIGHT**2, 1.0)
    views = np.where(pieces.owners == WHOLE, whole_view_weights(pieces, pieces.boxes), views)
    trust = (views * pieces.scores**2).tolist()

    best_rows = [max(group, key=trust.__getitem__) for group in groups]
    boxes, sources = pieces.boxes[best_rows], [[row] for row in best_rows]
    for index, (group, best) in enumerate(zip(groups, best_rows, strict=True)):
        if len(fragments := [row for row in group if is_cut[row]]) > 1:
            rows, stitched_trust = _to_stitch(pieces, np.array(fragments), cut_sides)
            if is_cut[best] or stitched_trust > trust[best]:
                boxes[index], sources[index] = extent(pieces.boxes[rows]), rows.tolist()
    return boxes, sources


def _cut_sides(pieces: Pieces, groups: list[list[int]]) -> Array:
    """Marks more fragments as cut: a model's box for one may stop well short of the tile's edge."""
    boxes, cut_sides = pieces.boxes, pieces.cut_sides.copy()
    interiors = pieces.crops_less(_WIDE_EDGE_MARGIN)
    is_long_in_whole = (pieces.owners == WHOLE) & pieces.are_longer_than_a_tile(boxes)
    for first, *rest in groups:  # the whole image's rows come first
        if is_long_in_whole[first] and rest:
            tiles = pieces.owners[rest]
            goes_on = sides_outside(boxes[first], pieces.crops[tiles])
            cut_sides[rest] |= goes_on & sides_outside(boxes[rest], interiors[tiles])
    return cut_sides


def _to_stitch(pieces: Pieces, fragments: Array, cut_sides: Array) -> tuple[Array, float]:
    """The fragments that are worth stitching, and how far to trust the box around them."""
    scores = pieces.scores[fragments]
    rows = fragments[scores >= _MIN_FRAGMENT_SCORE * scores.max()]
    boxes = pieces.boxes[rows]
    is_still_cut = (cut_sides[rows] & (boxes == extent(boxes))).any()
    view = CUT_VIEW_WEIGHT**2 if is_still_cut else _STITCHED_VIEW
    return rows, view * float(pieces.scores[rows].mean()) ** 2
