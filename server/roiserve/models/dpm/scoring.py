"""The score of each component at each place (Felzenszwalb et al., 2010, equations 8 and 9)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import roiserve_ops
from roiserve.models.batch import upload
from roiserve.models.dpm.features import DEPTH, Mosaics
from roiserve.models.dpm.layout import REACH, ROWS_AT_ONCE, Layout, overhang
from roiserve.models.spec import DpmSpec


class Responses(NamedTuple):
    """At each filter's top left cell."""

    roots: Tensor
    """[components, rows, columns]"""
    parts: Tensor
    """[rows, columns, components * parts], at twice the resolution."""


class Filters(nn.Module):
    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        parts = sum(len(one.anchors) for one in spec.components)
        self.roots = nn.Parameter(torch.zeros(len(spec.components), DEPTH, *spec.largest_window))
        """Zero to the right of and below a smaller window."""
        self.parts = nn.Parameter(torch.zeros(parts, DEPTH, *spec.part_size))

    def forward(self, mosaics: Mosaics) -> Responses:
        parts = functional.conv2d(_as_batch(mosaics.parts), self.parts)[0].permute(1, 2, 0)
        return Responses(self._root_responses(_as_batch(mosaics.roots)), parts)

    def _root_responses(self, features: Tensor) -> Tensor:
        """So few filters would leave most of a vector idle, so each does several rows at once."""
        count, spare = len(self.roots), ROWS_AT_ONCE - 1
        lowered = [functional.pad(self.roots, (0, 0, y, spare - y)) for y in range(ROWS_AT_ONCE)]
        filters = torch.cat(lowered).contiguous(memory_format=torch.channels_last)
        bands = functional.conv2d(features, filters, stride=(ROWS_AT_ONCE, 1))
        return bands.view(-1, count, *bands.shape[2:]).permute(1, 2, 0, 3).flatten(1, 2)


def _as_batch(mosaic: Tensor) -> Tensor:
    return mosaic[None].permute(0, 3, 1, 2)


class Scores(NamedTuple):
    margins: Tensor
    """[components, rows, columns], and minus infinity where a window is on no level."""
    levels: Tensor
    """int64 [rows, columns]: positions in the layout's levels."""
    costs: Tensor
    """[components * parts, 4]: what the parts paid to move."""


class Placement(nn.Module):
    """Moves each part to its best place, and sums."""

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec = spec
        self.costs = nn.Parameter(torch.zeros(sum(len(one.anchors) for one in spec.components), 4))
        self.biases = nn.Parameter(torch.zeros(len(spec.components), 3))
        """In the roots' first octave, the second, and the rest."""

    def forward(self, responses: Responses, layout: Layout) -> Scores:
        _, rows, columns = responses.roots.shape
        levels, slots = (
            upload(torch.from_numpy(one), self.costs.device)
            for one in self._places(layout, rows, columns)
        )
        biases = functional.pad(self.biases, (0, 1), value=-torch.inf)
        margins = biases.gather(1, slots.flatten(1)).view_as(slots).add_(responses.roots)
        placed = iter(roiserve_ops.distance_transform(responses.parts, self.costs, REACH).unbind(2))
        for margin, component in zip(margins, self.spec.components, strict=True):
            for y, x in component.anchors:
                margin += next(placed)[y::2, x::2][:rows, :columns]
        return Scores(margins, levels, self.costs)

    def _places(self, layout: Layout, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """Each position's level, and each component's bias there: 3 stands for none."""
        above, beside = overhang(self.spec)
        levels = np.zeros((rows, columns), np.int64)
        slots = np.full((len(self.spec.components), rows, columns), 3)
        for index, (_, cells, top, left) in enumerate(layout.levels):
            for slot, component in zip(slots, self.spec.components, strict=True):
                height, width = np.subtract(cells, component.window).tolist()
                window = np.s_[
                    top - above : top + height + above + 1,
                    left - beside : left + width + beside + 1,
                ]
                levels[window], slot[window] = index, min(2, index // self.spec.levels_an_octave)
        return levels, slots
