"""The region proposal network (Ren et al., 2015, section 3.1)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.layers import Conv
from roiserve.models.spec import Proposals

_MIN_SIDE = 2.0


class AnchorScores(NamedTuple):
    """Anchors are ordered by row, column, size and ratio."""

    logits: Tensor
    """[N, M]"""
    deltas: Tensor
    """[N, M, 4]"""
    anchors: Tensor
    """[M, 4], in canvas pixels."""


class ProposalNetwork(nn.Module):
    cell_anchors: Tensor

    def __init__(self, width: int, stride: int, settings: Proposals) -> None:
        super().__init__()
        self.stride = stride
        self.settings = settings
        halves = [
            (size / ratio**0.5 / 2, size * ratio**0.5 / 2)
            for size in settings.anchor_sizes
            for ratio in settings.anchor_ratios
        ]
        cell_anchors = torch.tensor([(-x, -y, x, y) for x, y in halves])
        self.register_buffer("cell_anchors", cell_anchors, persistent=False)
        self.hidden = Conv(width, width // 2, 1, relu=True)
        self.objectness = Conv(width // 2, len(halves), 1)
        self.deltas = Conv(width // 2, 4 * len(halves), 1)

    def forward(self, features: Tensor, sizes: Tensor) -> roiserve_ops.Selected:
        return self.select(self.score_anchors(features), sizes)

    def score_anchors(self, features: Tensor) -> AnchorScores:
        images, _, rows, columns = features.shape
        y, x = (torch.arange(0.5, count, device=features.device) for count in (rows, columns))
        centres = torch.cartesian_prod(y, x).flip(1).repeat(1, 2) * self.stride
        hidden = self.hidden(features)
        return AnchorScores(
            self.objectness(hidden).permute(0, 2, 3, 1).reshape(images, -1),
            self.deltas(hidden).permute(0, 2, 3, 1).reshape(images, -1, 4),
            (centres[:, None] + self.cell_anchors).flatten(0, 1),
        )

    def select(self, scores: AnchorScores, sizes: Tensor) -> roiserve_ops.Selected:
        return roiserve_ops.propose(
            *scores,
            sizes,
            iou_threshold=self.settings.iou_threshold,
            pre_nms_top_n=self.settings.pre_nms_top_n,
            post_nms_top_n=self.settings.post_nms_top_n,
            min_size=_MIN_SIDE,
        )
