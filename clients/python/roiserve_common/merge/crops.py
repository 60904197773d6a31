"""The crops of an image that a model was shown, and the boxes that it found in them."""

from collections.abc import Sequence

import numpy as np

from roiserve_common.boxes import Array, ragged_range, sides_outside

WHOLE = 0
"""The first crop is the whole image. The tiles follow row by row."""
_EDGE_MARGIN = 0.025  # of a tile's side: a box that ends this near to an edge may go on beyond it


class CropDetections:
    """P crops of an image, and the N boxes that they hold, all in the frame of that image."""

    def __init__(
        self,
        crops: Sequence[Sequence[int]],
        counts: Sequence[int],
        boxes: Array,
        scores: Array,
        class_ids: Array,
    ) -> None:
        """The rows come crop by crop, and `counts` says how many each crop has."""
        self.crops = np.array(crops, np.float64)
        self.boxes, self.scores = boxes.astype(np.float64), scores.astype(np.float64)
        self.class_ids = class_ids
        self.crop_ids = np.repeat(np.arange(len(crops)), counts)
        """[N]: the crop that found each box."""
        self.first_rows = np.cumsum([0, *counts])
        self.interiors = self.inset_crops(_EDGE_MARGIN)
        self.cut_sides = sides_outside(self.boxes, self.interiors[self.crop_ids])
        """bool [N, 4]: the sides at which each box reaches an edge that may have cut it."""

    @property
    def is_cut(self) -> Array:
        return np.asarray(self.cut_sides.any(1))

    @property
    def tile_size(self) -> Array:
        """The width and the height."""
        return np.asarray(self.crops[-1, 2:] - self.crops[-1, :2])

    def are_longer_than_a_tile(self, boxes: Array) -> Array:
        return np.asarray((boxes[:, 2:] - boxes[:, :2] > self.tile_size).any(1))

    def inset_crops(self, margin: float) -> Array:
        """[P, 4]: each crop, less a share of its side at the edges where it may cut an object."""
        starts, ends = self.crops[:, :2], self.crops[:, 2:]
        margins = margin * (ends - starts)
        inner_starts = np.where(starts > 0, starts + margins, -np.inf)
        inner_ends = np.where(ends < ends[WHOLE], ends - margins, np.inf)
        return np.concatenate([inner_starts, inner_ends], axis=1)

    def tiles_under(self, boxes: Array) -> tuple[Array, Array]:
        """Each box and tile that overlap, as the boxes' positions and the tiles' crops.

        The tiles form a grid, so each box's columns and rows of them are found by bisection.
        """
        lefts, tops, rights, bottoms = map(np.unique, self.crops[1:].T)
        x1, y1, x2, y2 = boxes.T
        box, row = ragged_range(bottoms.searchsorted(y1, "right"), tops.searchsorted(y2))
        pair, column = ragged_range(
            rights.searchsorted(x1[box], "right"), lefts.searchsorted(x2[box])
        )
        return box[pair], 1 + row[pair] * len(lefts) + column
