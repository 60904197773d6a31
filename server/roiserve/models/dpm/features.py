"""An image's HOG pyramid."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.core.images import Size
from roiserve.models.dpm.layout import Layout, lay_out, root_levels
from roiserve.spec import DpmSpec
from roiserve_ops.serving.mosaic import hog_cells, hog_into

HOG_CHANNELS = 32
"""HOG's 31 features, and one that is 1 outside the image."""


class HogPyramid(nn.Module):
    """HOG features at every scale."""

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec, self.gutter = spec, Size(*spec.part_size)
        self._lay_out = lru_cache(64)(lambda cells: lay_out(dict(cells), self.gutter))

    def forward(self, image: Tensor) -> tuple[Tensor, Layout]:
        """Lays the HOG levels of an image [3, H, W] in one mosaic [HOG_CHANNELS, rows, columns].

        The image must be large enough to have a level.
        """
        roots = root_levels(Size(*image.shape[1:]), self.spec)
        numbers = range(roots.start - self.spec.levels_an_octave, roots.stop)
        levels = dict(self._levels(Size(*image.shape[1:]), numbers))
        cells = {number: Size(*hog_cells(*level)) for number, level in levels.items()}
        layout = self._lay_out(tuple((number, cells[number]) for number in numbers))

        mosaic = image.new_zeros(HOG_CHANNELS, *layout.size, dtype=torch.float32)
        mosaic[-1] = 1
        image = smaller = image.contiguous()
        for number, (size, cell_size) in levels.items():
            if number < numbers.start + self.spec.levels_an_octave:  # a step's first level
                smaller = image
            if size != Size(*smaller.shape[1:]):
                smaller = roiserve_ops.shrink(smaller, size, by_area=self.spec.origin != "opencv")
            top, left, height, width = layout.regions[number]
            first_row, first_column = top + self.gutter.height, left + self.gutter.width
            hog_into(mosaic, first_row, first_column, smaller, cell_size)
            mosaic[-1, first_row : top + height - 1, first_column : left + width - 1] = 0
        return mosaic, layout

    def _levels(self, image: Size, numbers: range) -> Iterator[tuple[int, tuple[Size, int]]]:
        """Each level's image size and cell size, in the order in which one is made from another.

        Levels before 0 have smaller cells, and not a larger image.
        """
        octave, cell = self.spec.levels_an_octave, self.spec.cell_size
        for step in range(octave):
            size = self._scale_size(image, 2 ** (-step / octave))
            for number in numbers[step::octave]:
                if number >= octave:
                    size = self._scale_size(size, 0.5)
                yield number, (size, cell >> max(0, -(number // octave)))

    def _scale_size(self, size: Size, scale: float) -> Size:
        """Each origin's own rounding, since a model's thresholds were tuned to it."""
        if self.spec.origin == "opencv":
            return Size(*(round(side * scale) for side in size))
        return Size(*(math.floor(side * scale + 0.5) for side in size))
