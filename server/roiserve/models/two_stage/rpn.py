"""The region proposal network (Ren et al., 2015, section 3.1)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.layers.anchors import flatten_by_anchor, tile_anchors
from roiserve.models.layers.conv import Conv
from roiserve.spec import SingleLevelRpnSpec

_MIN_SIDE = 2.0


class RpnOutput(NamedTuple):
    """The RPN's raw output for M anchors, which are ordered by row, column, size and ratio."""

    logits: Tensor
    """[N, M]"""
    deltas: Tensor
    """[N, M, 4]"""
    anchors: Tensor
    """[M, 4], in canvas pixels."""


def flatten_rpn_maps(logits: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
    """Flattens [N, A, H, W] and [N, 4 * A, H, W] to [N, M] and [N, M, 4], in the anchors' order."""
    return logits.permute(0, 2, 3, 1).flatten(1), flatten_by_anchor(deltas, 4)


class SingleLevelRpn(nn.Module):
    """Scores and refines the anchors of one feature map, and keeps the best after NMS."""

    cell_anchors: Tensor

    def __init__(self, width: int, stride: int, settings: SingleLevelRpnSpec) -> None:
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

    def forward(
        self, features: Tensor, sizes: Tensor, _canvas: Sequence[int] = ()
    ) -> roiserve_ops.Selected:
        kept, overlap = self.settings.post_nms_top_n, self.settings.iou_threshold
        return self.select(self.score_anchors(features), sizes, kept, overlap)

    def score_anchors(self, features: Tensor) -> RpnOutput:
        hidden, strides = self.hidden(features), [self.stride] * 2
        anchors = tile_anchors(self.cell_anchors + self.stride / 2, features.shape[2:], strides)
        return RpnOutput(*flatten_rpn_maps(self.objectness(hidden), self.deltas(hidden)), anchors)

    def select(
        self, scores: RpnOutput, sizes: Tensor, kept: int, iou_threshold: float
    ) -> roiserve_ops.Selected:
        return roiserve_ops.propose(
            *scores,
            sizes,
            iou_threshold=iou_threshold,
            pre_nms_top_n=self.settings.pre_nms_top_n,
            post_nms_top_n=kept,
            min_size=_MIN_SIDE,
        )
