"""The score of each component at each place (Felzenszwalb et al., 2010, equations 8 and 9)."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import roiserve_ops
from roiserve.models.dpm.features import HOG_CHANNELS
from roiserve.models.dpm.layout import Layout
from roiserve.spec import DpmSpec

_MAX_DISPLACEMENT = 4
"""How many of its cells a part may move."""


def _piece_corners(spec: DpmSpec) -> list[tuple[int, ...]]:
    """Roots are cut into pieces of a part's size, so that all filters make one bank."""
    sides = zip(spec.largest_window, spec.part_size, strict=True)
    return list(product(*(range(0, whole, piece) for whole, piece in sides)))


class Filters(nn.Module):
    """The root and part filters of all components."""

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        parts = sum(len(component.anchors) for component in spec.components)
        self.roots = nn.Parameter(
            torch.zeros(len(spec.components), HOG_CHANNELS, *spec.largest_window)
        )
        """Zero to the right of and below a smaller window."""
        self.parts = nn.Parameter(torch.zeros(parts, HOG_CHANNELS, *spec.part_size))
        self._corners = _piece_corners(spec)

    def forward(self, mosaic: Tensor) -> Tensor:
        """[parts and then roots' pieces, rows, columns], at each filter's top left cell."""
        return functional.conv2d(mosaic, self.bank())

    def bank(self) -> Tensor:
        """All filters, as the weights of one convolution."""
        height, width = self.parts.shape[2:]
        roots = functional.pad(self.roots, (0, width, 0, height))
        pieces = [roots[..., y : y + height, x : x + width] for y, x in self._corners]
        return torch.cat([self.parts, torch.stack(pieces, 1).flatten(0, 1)]).contiguous()


class Windows(NamedTuple):
    """The best-scoring windows of all levels and components."""

    margins: Tensor
    components: Tensor
    corners: Tensor
    """[windows, 2] as y and x, in pixels."""
    steps: Tensor
    """[windows, 1]: the pixels in one of the root's cells."""
    positions: Tensor
    """int64 [windows, 2]: the row and column among its level's windows."""
    regions: Tensor
    """int64 [windows, 4]: the `Region` that its parts are in."""


class Placement(nn.Module):
    """Moves each part to its best place, and sums."""

    overhang: Tensor
    piece_anchors: Tensor
    part_anchors: Tensor

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec, components = spec, spec.components
        self.costs = nn.Parameter(
            torch.zeros(sum(len(component.anchors) for component in components), 4)
        )
        self.biases = nn.Parameter(torch.zeros(len(components), 3))
        """In the roots' first octave, the second, and the rest."""
        # A window may hang over its level's features by about half.
        overhang, gutter = np.array(spec.largest_window) // 2 + 1, np.array(spec.part_size)
        smallest = np.min([component.window for component in components], axis=0)
        self._extra_positions = (2 * overhang - smallest - gutter).tolist()
        constants = {
            "overhang": overhang,
            "piece_anchors": gutter - overhang + [_piece_corners(spec)] * len(components),
            # Features start one cell into the image, and the parts' cells are half the size.
            "part_anchors": gutter
            - 2 * overhang
            + 1
            + [component.anchors for component in components],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def forward(self, responses: Tensor, layout: Layout, max_windows: int) -> Windows:
        octave, (down, across) = self.spec.levels_an_octave, self._extra_positions
        numbers = list(layout.regions)[octave:]
        roots = [
            (*region, region.height + down, region.width + across)
            for region in map(layout.regions.__getitem__, numbers)
        ]
        parts = [(*a, *b[4:]) for a, b in zip(layout.regions.values(), roots, strict=False)]
        by_part, by_piece = responses.tensor_split([len(self.costs)])
        margins = roiserve_ops.place_parts(
            by_part, self.part_anchors, self.costs, parts, stride=2, reach=_MAX_DISPLACEMENT
        )
        no_costs = by_piece.new_zeros(len(by_piece), 4)
        margins += roiserve_ops.place_parts(
            by_piece, self.piece_anchors, no_costs, roots, stride=1, reach=0
        )
        # A copy from pageable memory would make the host wait for the device.
        table = torch.tensor(parts, pin_memory=margins.is_cuda)
        table = table.to(margins.device, non_blocking=True)
        counts = table[:, 4] * table[:, 5]
        levels = torch.repeat_interleave(counts, output_size=margins.shape[1])
        octaves = torch.arange(len(parts), device=margins.device) // octave
        margins += self.biases[:, octaves.clamp(max=2)].index_select(1, levels)

        best, indices = margins.flatten().topk(min(max_windows, margins.numel()), sorted=False)
        components, windows = indices // len(levels), indices % len(levels)
        levels = levels[windows]
        inside, columns = windows - (counts.cumsum(0) - counts)[levels], table[levels, 5]
        positions = torch.stack([inside // columns, inside % columns], 1)
        steps = self.spec.cell_size * ((levels[:, None] + numbers[0]) / octave).exp2()
        corners = (positions - self.overhang + 1) * steps
        return Windows(best, components, corners, steps, positions, table[levels, :4])

    def part_centres(self, responses: Tensor, windows: Windows) -> Tensor:
        """[windows, parts, 2] as y and x, in pixels.

        Finding the moves again for a few windows is cheaper than keeping them for all.
        """
        anchors, device = self.part_anchors[windows.components], responses.device
        parts = anchors.shape[1]
        channels = windows.components[:, None] * parts + torch.arange(parts, device=device)
        moves = torch.cartesian_prod(
            *[torch.arange(-_MAX_DISPLACEMENT, _MAX_DISPLACEMENT + 1, device=device)] * 2
        )
        corner, size = windows.regions[:, None, None].split(2, 3)
        resting = 2 * windows.positions[:, None] + anchors
        y, x = (corner + (resting[:, :, None] + moves).clamp(min=0).minimum(size - 1)).unbind(3)
        dy, dx = -moves.T.float()
        deformation_costs = self.costs[channels] @ torch.stack([dx * dx, dx, dy * dy, dy])
        placed = (
            resting + moves[(responses[channels[..., None], y, x] - deformation_costs).argmax(2)]
        )
        cells = zip(placed.unbind(2), self.spec.part_size, strict=True)
        centres = torch.stack([cell + 1 - side / 2 for cell, side in cells], 2)
        return centres * windows.steps[:, None] / 2
