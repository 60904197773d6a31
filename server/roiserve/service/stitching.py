"""Puts an object together from its fragments, when no one piece of the image showed all of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roiserve.core.boxes import extent
from roiserve.core.instances import KEYPOINTS, MASKS, Instances

_Array = NDArray[Any]


def stitch(fragments: Instances) -> tuple[_Array, dict[str, _Array]]:
    """The box [4] around all the fragments, and the extras of the object in it."""
    box = extent(fragments.boxes)
    extras = {}
    if (masks := fragments.extras.get(MASKS)) is not None:
        pairs = zip(masks, fragments.boxes, strict=True)
        extras[MASKS] = np.max(
            [_resampled_to(box, mask, own_box) for mask, own_box in pairs], axis=0
        )
    if (keypoints := fragments.extras.get(KEYPOINTS)) is not None:
        surest = keypoints[..., 2].argmax(0)
        extras[KEYPOINTS] = keypoints[surest, np.arange(len(surest))]
    return box, extras


def _resampled_to(box: _Array, mask: _Array, own_box: _Array) -> _Array:
    """A map [side, side] that covers `own_box`, resampled to cover `box`. It is zero elsewhere."""
    across, down = (_weights(box[axis::2], own_box[axis::2], len(mask)) for axis in (0, 1))
    moved: _Array = down @ mask @ across.T
    return moved


def _weights(span: _Array, own_span: _Array, side: int) -> _Array:
    """[new cell, old cell]: the share of each new cell that each old one covers, along one axis."""
    new, old = (np.linspace(start, end, side + 1) for start, end in (span, own_span))
    shared = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    weights: _Array = shared.clip(min=0) / max(new[1] - new[0], 1e-6)
    return weights
