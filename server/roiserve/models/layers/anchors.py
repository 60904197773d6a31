"""Anchor boxes, and the order in which a head's maps describe them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from roiserve.spec import RcnnSpec, RetinaNetSpec


class AnchorGenerator(nn.Module):
    """An imported model's anchors on each of its backbone's maps."""

    cell_anchors: Tensor

    def __init__(self, spec: RcnnSpec | RetinaNetSpec, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = strides
        self.rounds = spec.conventions.rounds_anchors
        levels = zip(spec.proposals.anchor_sizes, spec.proposals.anchor_ratios, strict=True)
        with torch.device("cpu"):  # arithmetic on the meta device would import PyTorch's compiler
            anchors = torch.stack(
                [_cell_anchors(*level, spec.conventions.sizes_first) for level in levels]
            )
            anchors = anchors.round() if self.rounds else anchors
        self.register_buffer("cell_anchors", anchors, persistent=False)
        self.per_cell = anchors.shape[1]

    def forward(self, level: int, cells: Sequence[int], canvas: Sequence[int]) -> Tensor:
        """The anchors [M, 4] of one level, whose map has `cells` rows and columns."""
        strides = [self.strides[level]] * 2
        if self.rounds:
            strides = [side // count for side, count in zip(canvas, cells, strict=True)]
        return tile_anchors(self.cell_anchors[level], cells, strides)


def tile_anchors(cell_anchors: Tensor, cells: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Repeats the first cell's anchors [A, 4] over a map, ordered by row, column and anchor."""
    y, x = (
        (torch.arange(count, device=cell_anchors.device) * stride).float()
        for count, stride in zip(cells, strides, strict=True)
    )
    y, x = torch.meshgrid(y, x, indexing="ij")
    return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + cell_anchors).flatten(0, 2)


def flatten_by_anchor(maps: Tensor, values: int) -> Tensor:
    """Flattens [N, A * values, H, W] to [N, M, values], in the anchors' order."""
    return torch.unflatten(maps.permute(0, 2, 3, 1), 3, (-1, values)).flatten(1, 3)


def _cell_anchors(sizes: Sequence[float], ratios: Sequence[float], sizes_first: bool) -> Tensor:
    """One cell's anchors [ratios * sizes, 4], centred on the origin."""
    tall, sides = torch.tensor(ratios).sqrt()[:, None], torch.tensor(sizes)
    widths, heights = 1 / tall * sides, tall * sides
    anchors = torch.stack([-widths, -heights, widths, heights], dim=2) / 2
    return (anchors.transpose(0, 1) if sizes_first else anchors).flatten(0, 1)
