"""What two-stage detectors share: backbone, proposals, a family's ROI head, suppression."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roiserve.models.backbones.base import Backbone
from roiserve.models.backbones.single_level_neck import NeckMaps
from roiserve.models.detector import Detections, Detector, ImageBatch
from roiserve.models.layers.boxes import gather_rows
from roiserve.models.layers.suppression import Candidates, NonMaxSuppression
from roiserve.models.two_stage.instance_heads import InstanceHead

_MAX_SURPLUS = 16


def box_features(features: Any) -> Any:
    """The part of a backbone's output that the proposals and the box head read."""
    return features.merged if isinstance(features, NeckMaps) else features


class RoiPredictions(NamedTuple):
    """A box head's output for R proposals per image."""

    boxes: Tensor
    """float32 [N, R, classes or 1, 4]: the refined boxes, clipped to their images."""
    scores: Tensor
    """float32 [N, R, classes], without the background. Zero for padding."""

    def first(self, count: int) -> "RoiPredictions":
        """What the head would have given for the best `count` proposals alone."""
        return RoiPredictions(self.boxes[:, :count], self.scores[:, :count])

    def candidates(self, class_mask: Tensor | None, limit: int) -> Candidates:
        """The pairs of a region and a class. Of very many, only the best `limit` get a box."""
        images, regions, classes = self.scores.shape
        scores = self.scores if class_mask is None else self.scores * class_mask.unsqueeze(1)
        if regions * classes <= _MAX_SURPLUS * limit:
            boxes = self.boxes.expand(-1, -1, classes, -1).flatten(1, 2)
            labels = torch.arange(classes, device=boxes.device).repeat(images, regions)
            return Candidates(boxes, scores.flatten(1), labels)
        scores, pairs = scores.flatten(1).topk(limit, sorted=False)
        rows = pairs if self.boxes.shape[2] > 1 else pairs // classes
        return Candidates(gather_rows(self.boxes.flatten(1, 2), rows), scores, pairs % classes)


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
        mask_scoring: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.proposals = proposals
        self.roi_head = roi_head
        self.suppression = suppression
        self.mask_scoring = mask_scoring
        self.extra_outputs = tuple(head.output for head in instance_heads)
        for head in instance_heads:  # each is a stage, under its output's name
            self.add_module(head.output.name, head)

    def forward(self, batch: ImageBatch) -> Detections:
        kept, features = self.find_boxes(batch)
        return self.add_extras(features, kept, batch)

    def find_boxes(self, batch: ImageBatch) -> tuple[Detections, Any]:
        features = self.backbone(batch.pixels)
        regions = self.score_regions(features, batch.sizes, batch.pixels.shape[2:])
        return self.select_objects(features, regions, batch), features

    def score_regions(
        self, features: Any, sizes: Tensor, canvas: Sequence[int] = ()
    ) -> RoiPredictions:
        """Proposes regions, best first, and classifies them. Only a pyramid needs `canvas`."""
        features = box_features(features)
        proposals = self.proposals(features, sizes, canvas)
        regions: RoiPredictions = self.roi_head(features, proposals, sizes)
        return regions

    def suppress(self, regions: RoiPredictions, class_mask: Tensor | None = None) -> Detections:
        candidates = regions.candidates(class_mask, self.suppression.candidates)
        kept: Detections = self.suppression(candidates)
        return kept

    def select_objects(
        self, features: Any, regions: RoiPredictions, batch: ImageBatch
    ) -> Detections:
        """Suppresses the regions, and lets any masks' quality change their scores."""
        kept = self.suppress(regions, batch.class_mask)
        if self.mask_scoring:
            kept = self.mask_scoring(features, kept, skips_padding=batch.row_limits is not None)
        return kept

    def add_extras(self, features: Any, kept: Detections, batch: ImageBatch) -> Detections:
        """Runs the mask and keypoint heads."""
        extras = {
            name: self.get_submodule(name)(features, kept, batch.row_limits)
            for name, _ in self.extra_outputs
        }
        return kept._replace(extras=extras)
