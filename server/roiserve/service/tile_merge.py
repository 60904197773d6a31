"""Merges the results for an image's crops by the client's rules, and stitches their extras."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roiserve.core.images import Crop
from roiserve.core.instances import KEYPOINTS, MASKS, Instances
from roiserve_common.merge import CropDetections, best_keypoints, merge_detections

_Array = NDArray[Any]


def merge(by_crop: Mapping[Crop, Instances]) -> Instances:
    """One row for each object, best score first, in the frame of the whole image.

    The first crop is the whole image, and the tiles follow row by row. Each result is in the
    frame of its own crop.
    """
    parts = [found.shifted(crop.x1, crop.y1) for crop, found in by_crop.items()]
    found, counts = Instances.concatenate(parts), list(map(len, parts))
    merged = merge_detections(
        CropDetections(list(by_crop), counts, found.boxes, found.scores, found.class_ids)
    )

    objects = found[np.array([rows[0] for rows in merged.sources], np.int64)]
    for index, rows in enumerate(merged.sources):
        if len(rows) > 1:
            for name, values in _stitch_extras(found[np.array(rows)], merged.boxes[index]).items():
                objects.extras[name][index] = values
    boxes, scores = merged.boxes.astype(np.float32), merged.scores.astype(np.float32)
    return replace(objects, boxes=boxes, scores=scores)


def _stitch_extras(fragments: Instances, box: _Array) -> dict[str, _Array]:
    """The mask and the keypoints of the object in a box [4] that goes around its fragments."""
    extras = {}
    if (masks := fragments.extras.get(MASKS)) is not None:
        pairs = zip(masks, fragments.boxes, strict=True)
        extras[MASKS] = np.max([_resample_mask(box, *pair) for pair in pairs], axis=0)
    if (keypoints := fragments.extras.get(KEYPOINTS)) is not None:
        extras[KEYPOINTS] = best_keypoints(keypoints)
    return extras


def _resample_mask(box: _Array, mask: _Array, own_box: _Array) -> _Array:
    """A map [side, side] that covers `own_box`, resampled to cover `box`. It is zero elsewhere."""
    across, down = (_overlap_weights(box[axis::2], own_box[axis::2], len(mask)) for axis in (0, 1))
    moved: _Array = down @ mask @ across.T
    return moved


def _overlap_weights(span: _Array, own_span: _Array, side: int) -> _Array:
    """[new cell, old cell]: the share of each new cell that each old one covers, along one axis."""
    new, old = (np.linspace(start, end, side + 1) for start, end in (span, own_span))
    shared = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    weights: _Array = shared.clip(min=0) / max(new[1] - new[0], 1e-6)
    return weights
