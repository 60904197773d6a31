"""Merges what a model found in overlapping tiles, and in the whole image, into one result.

The server merges an image's tiles with it, and `detect` merges a map's windows. It needs NumPy.

Suppression across all the boxes cannot do this. A tile's edge cuts objects, and a fragment neither
overlaps its object enough to be removed, nor can be told from a small object in front of a large
one. So the merge has three steps, whose time grows with the number of boxes:

1. `matches` groups the boxes that show one object.
2. `extents` chooses each object's box: one that no edge has cut, or its fragments stitched.
3. `votes` scores it by a vote of the crops, each by how good a view of it it had.
"""

from typing import NamedTuple

import numpy as np

from roiserve_common.boxes import Array
from roiserve_common.merge.crops import CropDetections
from roiserve_common.merge.extents import choose_boxes
from roiserve_common.merge.matches import group_rows
from roiserve_common.merge.votes import vote

__all__ = ["CropDetections", "Merged", "best_keypoints", "merge_detections"]


class Merged(NamedTuple):
    """M objects, best score first."""

    boxes: Array
    scores: Array
    sources: list[list[int]]
    """The one row that each box is from, or the fragments that it goes around."""


def merge_detections(found: CropDetections) -> Merged:
    groups = group_rows(found)
    if not groups:
        return Merged(found.boxes, found.scores, [])
    boxes, sources = choose_boxes(found, groups)
    scores = vote(found, groups, boxes)
    order = np.argsort(-scores, kind="stable")
    return Merged(boxes[order], scores[order], [sources[index] for index in order.tolist()])


def best_keypoints(of_fragments: Array) -> Array:
    """[points, 3], each point from the fragment that scores it best, of [fragments, points, 3]."""
    surest = of_fragments[..., 2].argmax(0)
    return np.asarray(of_fragments[surest, np.arange(len(surest))])
