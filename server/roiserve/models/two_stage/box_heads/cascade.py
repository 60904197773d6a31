"""Cascade R-CNN's box head (Cai and Vasconcelos, 2018)."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.boxes import boxes_to_rois
from roiserve.models.two_stage.box_heads.fpn_head import PyramidBoxHead
from roiserve.models.two_stage.detector import RoiPredictions
from roiserve.spec import RcnnSpec


class CascadeHead(nn.Module):
    """Box heads in a row. Each refines the boxes of the one before, and all vote on the class."""

    def __init__(self, spec: RcnnSpec, maps: Sequence[ShapeSpec]) -> None:
        super().__init__()
        stage_weights = (spec.roi_head.delta_weights, *spec.roi_head.later_delta_weights)
        self.stages = nn.ModuleList(
            PyramidBoxHead(spec, maps, weights) for weights in stage_weights
        )
        self.averages_logits = spec.conventions.averages_logits

    def forward(
        self, levels: Sequence[Tensor], proposals: roiserve_ops.Selected, sizes: Tensor
    ) -> RoiPredictions:
        stages = cast(Sequence[PyramidBoxHead], self.stages)
        boxes, stage_logits = proposals.boxes, []
        for stage in stages:
            logits, deltas = stage.predict(stage.pool(levels, boxes_to_rois(boxes)), sizes.shape[0])
            stage_logits.append(logits)
            if len(stage_logits) < len(stages):  # the next stage gets the box of the best class
                best = logits[..., 1 : 1 + stage.classes].argmax(-1)
                best_deltas = deltas.gather(2, best[:, :, None, None].expand(-1, -1, 1, 4))
                boxes = stage.refine(boxes, best_deltas, sizes)[:, :, 0]

        stacked = torch.stack(stage_logits)
        scores = (
            stacked.mean(0).softmax(-1) if self.averages_logits else stacked.softmax(-1).mean(0)
        )
        return stage.predictions(stage.refine(boxes, deltas, sizes), scores, proposals)
