"""Chooses each object's box, from its boxes in several crops."""

import numpy as np

from roiserve_common.boxes import Array, enclosing_box, sides_outside
from roiserve_common.merge.crops import WHOLE, CropDetections
from roiserve_common.merge.votes import CUT_VIEW_WEIGHT, whole_view_weights

_WIDE_EDGE_MARGIN = 0.15  # of a tile's side, where the whole image shows that an object goes on
_MIN_FRAGMENT_SCORE = 0.3  # as a share of the best fragment's, to be stitched
_STITCHED_VIEW = 2.0  # several tiles agree on such a box


def choose_boxes(found: CropDetections, groups: list[list[int]]) -> tuple[Array, list[list[int]]]:
    """Boxes [M, 4] and their rows: each group's most trusted, or its fragments stitched."""
    cut_sides = _cut_sides(found, groups)
    is_cut = np.asarray(cut_sides.any(1))
    views = np.where(is_cut, CUT_VIEW_WEIGHT**2, 1.0)
    views = np.where(found.crop_ids == WHOLE, whole_view_weights(found, found.boxes), views)
    trust = (views * found.scores**2).tolist()

    best_rows = [max(group, key=trust.__getitem__) for group in groups]
    boxes, sources = found.boxes[best_rows], [[row] for row in best_rows]
    for index, (group, best) in enumerate(zip(groups, best_rows)):
        if len(fragments := [row for row in group if is_cut[row]]) > 1:
            rows, stitched_trust = _to_stitch(found, np.array(fragments), cut_sides)
            if is_cut[best] or stitched_trust > trust[best]:
                boxes[index], sources[index] = enclosing_box(found.boxes[rows]), rows.tolist()
    return boxes, sources


def _cut_sides(found: CropDetections, groups: list[list[int]]) -> Array:
    """Marks more fragments as cut: a model's box for one may stop well short of the tile's edge."""
    boxes, cut_sides = found.boxes, found.cut_sides.copy()
    interiors = found.inset_crops(_WIDE_EDGE_MARGIN)
    is_long_in_whole = (found.crop_ids == WHOLE) & found.are_longer_than_a_tile(boxes)
    for first, *rest in groups:  # the whole image's rows come first
        if is_long_in_whole[first] and rest:
            tiles = found.crop_ids[rest]
            goes_on = sides_outside(boxes[first], found.crops[tiles])
            cut_sides[rest] |= goes_on & sides_outside(boxes[rest], interiors[tiles])
    return cut_sides


def _to_stitch(found: CropDetections, fragments: Array, cut_sides: Array) -> tuple[Array, float]:
    """The fragments that are worth stitching, and how far to trust the box around them."""
    scores = found.scores[fragments]
    rows = fragments[scores >= _MIN_FRAGMENT_SCORE * scores.max()]
    boxes = found.boxes[rows]
    is_still_cut = (cut_sides[rows] & (boxes == enclosing_box(boxes))).any()
    view = CUT_VIEW_WEIGHT**2 if is_still_cut else _STITCHED_VIEW
    return rows, view * float(found.scores[rows].mean()) ** 2
