"""An image's HOG pyramid."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.images.sizing import Size
from roiserve.models.dpm.layout import Layout, lay_out, level_numbers
from roiserve.models.spec import DpmSpec

DEPTH = 32
"""HOG's 31 features, and one that is 1 outside the image."""


class Mosaics(NamedTuple):
    layout: Layout
    roots: Tensor
    """[rows, columns, DEPTH]"""
    parts: Tensor
    """[2 * rows, 2 * columns, DEPTH]"""


class FeaturePyramid(nn.Module):
    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec = spec
        self._lay_out = lru_cache(64)(lambda cells: lay_out(dict(cells), spec))

    def forward(self, image: Tensor) -> Mosaics:
        """`image` is [3, H, W], and large enough to have a level."""
        numbers, octave = (
            level_numbers(Size(*image.shape[1:]), self.spec),
            self.spec.levels_an_octave,
        )
        features = dict(self._levels(image.contiguous(), numbers.start - octave, numbers.stop))
        layout = self._lay_out(tuple((k, Size(*features[k].shape[:2])) for k in numbers))
        outside = (torch.arange(DEPTH, device=image.device) == DEPTH - 1).float()
        roots, parts = (
            outside.expand(scale * layout.size.height, scale * layout.size.width, -1).contiguous()
            for scale in (1, 2)
        )
        for number, _, top, left in layout.levels:
            _paste(roots, features[number], top, left)
            # Features start one cell into the image, and the parts' cells are half the size.
            _paste(parts, features[number - octave], 2 * top - 1, 2 * left - 1)
        return Mosaics(layout, roots, parts)

    def _levels(self, image: Tensor, first: int, end: int) -> Iterator[tuple[int, Tensor]]:
        """Levels before 0 have smaller cells, and not a larger image."""
        octave, cell = self.spec.levels_an_octave, self.spec.cell_size
        for step in range(octave):
            smaller = self._shrunk(image, 2 ** (-step / octave)) if step else image
            for number in range(first + step, end, octave):
                if number >= octave:
                    smaller = self._shrunk(smaller, 0.5)
                yield number, roiserve_ops.hog(smaller, cell >> max(0, -(number // octave)))

    def _shrunk(self, image: Tensor, scale: float) -> Tensor:
        """Each origin's own way, since a model's thresholds were tuned to it."""
        if self.spec.origin == "opencv":
            return roiserve_ops.shrink(image, [round(side * scale) for side in image.shape[1:]])
        size = [math.floor(side * scale + 0.5) for side in image.shape[1:]]
        return roiserve_ops.shrink(image, size, by_area=True)


def _paste(mosaic: Tensor, features: Tensor, top: int, left: int) -> None:
    mosaic[top : top + features.shape[0], left : left + features.shape[1]] = features
