"""The region proposal network on a feature pyramid (Lin et al., 2017, section 4.1)."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

import roiserve_ops
from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.anchors import AnchorGenerator
from roiserve.models.layers.boxes import clamp_log_scale, gather_rows
from roiserve.models.layers.conv import Conv, convolution_stack
from roiserve.models.two_stage.rpn import RpnOutput, flatten_rpn_maps
from roiserve.spec import RcnnSpec
from roiserve_ops.serving.proposals import propose_by_level


class PyramidRpn(nn.Module):
    """Proposes boxes on the backbone's maps, and keeps the best of them all."""

    def __init__(self, spec: RcnnSpec, maps: Sequence[ShapeSpec]) -> None:
        super().__init__()
        self.settings, self.conventions = spec.proposals, spec.conventions
        self.anchors = AnchorGenerator(spec, [level.stride for level in maps])
        width = self.settings.width or maps[0].channels
        self.hidden = convolution_stack([maps[0].channels, *[width] * self.settings.convolutions])
        self.objectness = Conv(width, self.anchors.per_cell, 1)
        self.deltas = Conv(width, 4 * self.anchors.per_cell, 1)

    def forward(
        self, levels: Sequence[Tensor], sizes: Tensor, canvas: Sequence[int]
    ) -> roiserve_ops.Selected:
        settings = self.settings
        proposing = range(settings.first_level, len(levels))
        scored = [self._score_anchors(levels[index], index, canvas) for index in proposing]
        by_level = propose_by_level(
            [level.logits for level in scored],
            [level.deltas for level in scored],
            [level.anchors for level in scored],
            sizes,
            iou_threshold=settings.iou_threshold,
            pre_nms_top_n=settings.pre_nms_top_n,
            post_nms_top_n=min(settings.pre_nms_top_n, settings.post_nms_top_n),
            min_size=max(settings.min_side, self.conventions.min_proposal_side),
        )
        indices, boxes, logits = (field.flatten(1, 2) for field in by_level[:3])
        real = (indices >= 0) & (logits.sigmoid() >= settings.min_score)
        count = min(settings.post_nms_top_n, logits.shape[1])
        logits, best = logits.masked_fill(~real, -math.inf).topk(count)
        real = logits > -math.inf
        boxes = gather_rows(boxes, best)
        return roiserve_ops.Selected(best.where(real, -1), boxes, logits, real.sum(1))

    def _score_anchors(self, level: Tensor, index: int, canvas: Sequence[int]) -> RpnOutput:
        hidden = self.hidden(level)
        logits, deltas = flatten_rpn_maps(self.objectness(hidden), self.deltas(hidden))
        anchors = self.anchors(index, hidden.shape[2:], canvas)
        deltas = clamp_log_scale(deltas.float(), self.conventions.min_log_scale)
        return RpnOutput(logits, deltas, anchors)
