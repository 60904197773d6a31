"""What two-stage detectors share: backbone, proposals, a family's ROI head, suppression."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.backbones.base import Backbone
from roiserve.models.backbones.single_level_neck import NeckMaps
from roiserve.models.detector import Detections, Detector, ImageBatch
from roiserve.models.layers.boxes import is_large_enough
from roiserve.models.two_stage.instance_heads import InstanceHead
from roiserve.spec import Thresholds


def box_features(features: Any) -> Any:
    """The part of a backbone's output that the proposals and the box head read."""
    return features.merged if isinstance(features, NeckMaps) else features


class RoiPredictions(NamedTuple):
    """A box head's output for R proposals per image."""

    boxes: Tensor
    """float32 [N, R, classes or 1, 4]: the refined boxes, clipped to their images."""
    scores: Tensor
    """float32 [N, R, classes], without the background. Zero for padding."""


class NonMaxSuppression(nn.Module):
    """Keeps the best pairs of a region and a class, with NMS inside each class."""

    def __init__(self, thresholds: Thresholds, candidates: int, min_side: float = 0) -> None:
        """The best `candidates` take part. Boxes under `min_side` are dropped after the cap."""
        super().__init__()
        self.thresholds, self.candidates, self.min_side = thresholds, candidates, min_side

    def forward(self, regions: RoiPredictions, class_mask: Tensor | None = None) -> Detections:
        images, count, classes = regions.scores.shape
        boxes = regions.boxes.expand(-1, -1, classes, -1).flatten(1, 2)
        labels = torch.arange(classes, device=boxes.device).repeat(images, count)
        scores = regions.scores if class_mask is None else regions.scores * class_mask.unsqueeze(1)
        kept = self._select(boxes, scores.flatten(1), labels)
        if self.min_side:
            scores = kept.scores * is_large_enough(kept.boxes, self.min_side)
            return self._select(kept.boxes, scores, kept.labels)
        return kept

    def _select(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Detections:
        kept = roiserve_ops.select_boxes(
            boxes,
            scores,
            labels,
            iou_threshold=self.thresholds.iou_threshold,
            pre_nms_top_n=self.candidates,
            post_nms_top_n=self.thresholds.max_boxes,
            min_score=self.thresholds.min_score,
        )
        labels = labels.gather(1, kept.indices.clamp(min=0))
        return Detections(kept.boxes, kept.scores, labels, kept.counts)


class TwoStageDetector(Detector):
    """Runs a backbone, proposes regions, classifies them, suppresses, and runs any more heads."""

    def __init__(
        self,
        *,
        backbone: Backbone,
        proposals: nn.Module,
        roi_head: nn.Module,
        suppression: NonMaxSuppression,
        instance_heads: Sequence[InstanceHead] = (),
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.proposals = proposals
        self.roi_head = roi_head
        self.suppression = suppression
        self.extra_outputs = tuple(head.output for head in instance_heads)
        for head in instance_heads:  # each is a stage, under its output's name
            self.add_module(head.output.name, head)

    def forward(self, batch: ImageBatch) -> Detections:
        kept, features = self.find_boxes(batch)
        extras = {
            name: self.get_submodule(name)(features, kept, batch.row_limits)
            for name, _ in self.extra_outputs
        }
        return kept._replace(extras=extras)

    def find_boxes(self, batch: ImageBatch) -> tuple[Detections, Any]:
        features = self.backbone(batch.pixels)
        return self.detect(
            features, batch.sizes, batch.pixels.shape[2:], batch.class_mask
        ), features

    def detect(
        self,
        features: Any,
        sizes: Tensor,
        canvas: Sequence[int] = (),
        class_mask: Tensor | None = None,
    ) -> Detections:
        """Finds the boxes in the backbone's features. Only a pyramid's anchors need `canvas`."""
        features = box_features(features)
        regions = self.roi_head(features, self.proposals(features, sizes, canvas), sizes)
        kept: Detections = self.suppression(regions, class_mask)
        return kept
