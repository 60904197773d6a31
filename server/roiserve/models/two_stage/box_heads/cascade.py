"""Cascade R-CNN's box head (Cai and Vasconcelos, 2018)."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.backbones.base import ShapeSpec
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
            logits, deltas = stage.predict(stage.roi_features(levels, boxes))
            stage_logits.append(logits)
            if len(stage_logits) < len(stages):
                boxes = stage.refine(boxes, _deltas_of_best_class(logits, deltas), sizes)[:, :, 0]

        stacked = torch.stack(stage_logits)
        if self.averages_logits:
            scores = stage.probabilities(stacked.mean(0))
        else:
            scores = stage.probabilities(stacked).mean(0)
        return stage.predictions(stage.refine(boxes, deltas, sizes), scores, proposals)


def _deltas_of_best_class(logits: Tensor, deltas: Tensor) -> Tensor:
    """Picks [N, R, 1, 4] from deltas [N, R, classes or 1, 4]."""
    classes = deltas.shape[2]
    if classes == 1:
        return deltas
    best = logits[..., 1 : 1 + classes].argmax(-1)
    return deltas.gather(2, best[:, :, None, None].expand(-1, -1, 1, 4))
