"""Decides which boxes, from different crops of an image, show the same object.

Two crops' boxes are compared only inside the region that both crops see, where a fragment and its
object look alike. Two boxes from one crop are never joined, since the model has told them apart.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from roiserve_common.boxes import (
    Array,
    area,
    clip_boxes,
    intersection_area,
    iou,
    sides_inside,
    sides_outside,
)
from roiserve_common.merge.crops import CropDetections

_MIN_IOU = 0.4
_SLACK = 0.025  # of a tile's side: how far apart two crops may place one side of an object
_MIN_ALIGNMENT = 0.2
_PAIRS_AT_ONCE = 1 << 16


def group_rows(found: CropDetections) -> list[list[int]]:
    """Each object's rows, with at most one from any crop. The likeliest matches are made first."""
    crop_ids, boxes = found.crop_ids.tolist(), found.boxes
    group_of = [
        _Group({crop_id: row}, None if is_cut else row)
        for row, (crop_id, is_cut) in enumerate(zip(crop_ids, found.is_cut.tolist()))
    ]
    for row, other_row in _matches(found):
        larger, smaller = group_of[row], group_of[other_row]
        if len(larger.rows) < len(smaller.rows):
            larger, smaller = smaller, larger
        if larger is smaller or not larger.rows.keys().isdisjoint(smaller.rows.keys()):
            continue
        if larger.uncut is None:
            larger.uncut = smaller.uncut
        elif smaller.uncut is not None and iou(*boxes[[larger.uncut, smaller.uncut]]) < _MIN_IOU:
            continue  # two neighbours in a crowd may both match one fragment
        larger.rows.update(smaller.rows)
        for member in smaller.rows.values():
            group_of[member] = larger
    return [sorted(group.rows.values()) for group in dict.fromkeys(group_of)]


@dataclass(eq=False)
class _Group:
    rows: dict[int, int]
    """By their crops."""
    uncut: int | None
    """One of them that shows the whole object."""


def _matches(found: CropDetections) -> list[list[int]]:
    """The pairs of rows that may be one object, likeliest first."""
    all_pairs, likelihoods = [], []
    for pairs in _candidates(found):
        similarity = _similarity(found, pairs)
        pairs, similarity = pairs[:, similarity > 0], similarity[similarity > 0]
        all_pairs.append(pairs)
        likelihoods.append(similarity * np.sqrt(found.scores[pairs].prod(0)))
    order = np.argsort(-np.concatenate(likelihoods), kind="stable")
    matches: list[list[int]] = np.concatenate(all_pairs, axis=1).T[order].tolist()
    return matches


def _candidates(found: CropDetections) -> Iterator[Array]:
    """Batches [2, M] of pairs of rows, from different crops, that overlap and share a class."""
    boxes, class_ids, first_rows = found.boxes, found.class_ids, found.first_rows
    # Each tile meets the boxes of earlier crops that reach into it.
    rows, tiles = found.tiles_under(boxes)
    is_earlier = found.crop_ids[rows] < tiles
    order = np.argsort(tiles[is_earlier], kind="stable")
    rows, tiles = rows[is_earlier][order], tiles[is_earlier][order]
    starts = tiles.searchsorted(np.arange(len(found.crops) + 1))

    batch, count = [np.empty((2, 0), np.int64)], 0
    for tile in np.unique(tiles).tolist():
        visitors = rows[starts[tile] : starts[tile + 1]]
        own = slice(first_rows[tile], first_rows[tile + 1])
        is_same_class = class_ids[visitors, None] == class_ids[own]
        left, right = np.nonzero(
            is_same_class & (intersection_area(boxes[visitors, None], boxes[own]) > 0)
        )
        batch.append(np.stack([visitors[left], own.start + right]))
        if (count := count + len(left)) > _PAIRS_AT_ONCE:
            yield np.concatenate(batch, axis=1)
            batch, count = batch[:1], 0
    yield np.concatenate(batch, axis=1)


def _similarity(found: CropDetections, pairs: Array) -> Array:
    """[M], from 0 to 1, for pairs of rows [2, M]. It is 0 for those that cannot be one object."""
    boxes, crops = found.boxes[pairs], found.crops[found.crop_ids[pairs]]
    shared = clip_boxes(*crops)
    as_boxes = iou(*clip_boxes(boxes, shared))

    # A slanted object fills little of its box, so two clipped boxes of it need not look alike.
    slack = _SLACK * found.tile_size
    as_lines = _alignment(boxes, shared, slack)
    may_go_on = found.is_cut[pairs].any(0) & _reach_each_other(boxes, crops, slack)
    is_slanted = may_go_on & (as_lines >= _MIN_ALIGNMENT)
    # The cube lets a line outrank a rough match of boxes, which two crossing objects may have.
    return np.asarray(np.maximum(as_boxes**3 * (as_boxes >= _MIN_IOU), as_lines * is_slanted))


def _reach_each_other(boxes: Array, crops: Array, slack: Array) -> Array:
    """bool [M]: whether boxes [2, M, 4] could be two views of one object, of any shape.

    An object touches each side of its box. So if one crop sees all of a side of the other's box,
    its own box must reach that side.
    """
    others, grown = boxes[::-1], boxes + np.concatenate([-slack, slack])
    is_missed = sides_inside(others, crops) & sides_outside(others, grown)
    return np.asarray(~is_missed.any((0, 2)))


def _alignment(boxes: Array, shared: Array, slack: Array) -> Array:
    """[M], from 0 to 1: how nearly the diagonals of boxes [2, M, 4] coincide in their regions."""
    best = np.zeros(len(shared))
    for diagonals in (boxes, boxes[..., [0, 3, 2, 1]]):
        parts, is_inside = _boxes_of_lines(diagonals, shared)
        parts += np.concatenate([-slack, slack])
        around = np.concatenate([parts[..., :2].min(0), parts[..., 2:].max(0)], axis=-1)
        best = np.maximum(best, is_inside.all(0) * area(parts).min(0) / area(around))
    return best


def _boxes_of_lines(lines: Array, regions: Array) -> tuple[Array, Array]:
    """The box around each line's part in its region, and whether it has such a part."""
    starts, steps = lines[..., :2], lines[..., 2:] - lines[..., :2]
    corners = np.stack([regions[:, :2], regions[:, 2:]])[:, None]
    crossings = (corners - starts) / np.where(steps == 0, 1e-9, steps)
    enters = crossings.min(0).max(-1, keepdims=True).clip(0, 1)
    leaves = crossings.max(0).min(-1, keepdims=True).clip(0, 1)
    ends = starts + np.stack([enters, leaves]) * steps
    return np.concatenate([ends.min(0), ends.max(0)], axis=-1), (enters < leaves)[..., 0]
