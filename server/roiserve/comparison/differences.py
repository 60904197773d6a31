"""How far apart two sides' answers for one object are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roiserve.core.errors import DataError
from roiserve_client import Detection, Keypoint, Mask
from roiserve_common.masks import run_lengths


class MaskDifference(NamedTuple):
    pixels: int
    """Those that are in only one of the two masks."""
    union: int

    @property
    def iou(self) -> float:
        return 1 - self.pixels / max(self.union, 1)


class Differences(NamedTuple):
    """The differences within a pair. A mask or keypoints count only if both sides have them."""

    score: float
    box: float
    """The furthest that an edge has moved, in pixels."""
    mask: MaskDifference | None
    keypoints: NDArray[np.float64] | None
    """[points, 3]: how far each has moved in x, in y and in score."""


def measure_differences(a: Detection, b: Detection) -> Differences:
    return Differences(
        abs(a.score - b.score),
        float(np.abs(np.subtract(a.box, b.box)).max()),
        _mask_difference(a.mask, b.mask) if a.mask and b.mask else None,
        _keypoint_differences(a.keypoints, b.keypoints) if a.keypoints and b.keypoints else None,
    )


def _mask_difference(a: Mask, b: Mask) -> MaskDifference:
    runs = [np.array(run_lengths(mask)) for mask in (a, b)]
    both_areas = sum(int(lengths[1::2].sum()) for lengths in runs)
    if a.size != b.size:
        return MaskDifference(both_areas, both_areas)
    # The masks start alike, and each run's end switches them between alike and unlike.
    switches = np.sort(np.concatenate([lengths.cumsum() for lengths in runs]))
    unlike = int(np.diff(switches)[::2].sum())
    return MaskDifference(unlike, (both_areas + unlike) // 2)


def _keypoint_differences(a: Sequence[Keypoint], b: Sequence[Keypoint]) -> NDArray[np.float64]:
    if len(a) != len(b):
        raise DataError(f"one side gives {len(a)} keypoints for an object, and the other {len(b)}")
    return np.asarray(np.abs(np.subtract(a, b)))
