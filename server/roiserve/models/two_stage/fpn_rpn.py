"""The region proposal network on a feature pyramid (Lin et al., 2017, section 4.1)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.boxes import clamp_log_scale
from roiserve.models.layers.conv import Conv, convolution_stack
from roiserve.models.two_stage.rpn import RpnOutput, flatten_rpn_maps, tile_anchors
from roiserve.spec import RcnnSpec
from roiserve_ops.serving.proposals import propose_by_level


class PyramidRpn(nn.Module):
    """Proposes boxes on each level of the pyramid, and keeps the best of all the levels."""

    cell_anchors: Tensor

    def __init__(self, spec: RcnnSpec, maps: Sequence[ShapeSpec]) -> None:
        super().__init__()
        self.settings, self.conventions = spec.proposals, spec.conventions
        self.strides = [level.stride for level in maps]
        levels = zip(self.settings.anchor_sizes, self.settings.anchor_ratios, strict=True)
        with torch.device("cpu"):  # arithmetic on the meta device would import PyTorch's compiler
            anchors = torch.stack(
                [_cell_anchors(*level, self.conventions.sizes_first) for level in levels]
            )
            anchors = anchors.round() if self.conventions.rounds_anchors else anchors
        self.register_buffer("cell_anchors", anchors, persistent=False)
        width = maps[0].channels
        self.hidden = convolution_stack([width] * (1 + self.settings.convolutions))
        self.objectness = Conv(width, anchors.shape[1], 1)
        self.deltas = Conv(width, 4 * anchors.shape[1], 1)

    def forward(
        self, levels: Sequence[Tensor], sizes: Tensor, canvas: Sequence[int]
    ) -> roiserve_ops.Selected:
        settings = self.settings
        scored = [self._score_anchors(level, index, canvas) for index, level in enumerate(levels)]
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
        boxes = boxes.gather(1, best[..., None].expand(-1, -1, 4))
        return roiserve_ops.Selected(best.where(real, -1), boxes, logits, real.sum(1))

    def _score_anchors(self, level: Tensor, index: int, canvas: Sequence[int]) -> RpnOutput:
        hidden = self.hidden(level)
        cells, strides = hidden.shape[2:], [self.strides[index]] * 2
        if self.conventions.rounds_anchors:
            strides = [side // count for side, count in zip(canvas, cells, strict=True)]
        logits, deltas = flatten_rpn_maps(self.objectness(hidden), self.deltas(hidden))
        anchors = tile_anchors(self.cell_anchors[index], cells, strides)
        deltas = clamp_log_scale(deltas.float(), self.conventions.min_log_scale)
        return RpnOutput(logits, deltas, anchors)


def _cell_anchors(sizes: Sequence[float], ratios: Sequence[float], sizes_first: bool) -> Tensor:
    """One cell's anchors [ratios * sizes, 4], centred on the origin."""
    tall, sides = torch.tensor(ratios).sqrt()[:, None], torch.tensor(sizes)
    widths, heights = 1 / tall * sides, tall * sides
    anchors = torch.stack([-widths, -heights, widths, heights], dim=2) / 2
    return (anchors.transpose(0, 1) if sizes_first else anchors).flatten(0, 1)
