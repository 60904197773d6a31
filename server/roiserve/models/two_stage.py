"""What two-stage detectors share: backbone, proposals, a family's ROI head, suppression."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.batch import ImageBatch
from roiserve.models.detector import Detections, Detector
from roiserve.models.neck import Neck
from roiserve.models.proposals import ProposalNetwork
from roiserve.models.resnet import ResNet50
from roiserve.models.spec import Thresholds


class Backbone(nn.Module):
    def __init__(self, trunk: ResNet50, neck: Neck) -> None:
        super().__init__()
        self.trunk = trunk
        self.neck = neck

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.neck(self.trunk(pixels))
        return features


class Regions(NamedTuple):
    """An ROI head's verdict on R proposals an image."""

    boxes: Tensor
    """float32 [N, R, 4]: the refined boxes, clipped to their images."""
    scores: Tensor
    """float32 [N, R, classes], without the background. Zero for padding."""


class Suppression(nn.Module):
    """Keeps the best pairs of a region and a class, with NMS inside each class."""

    _CANDIDATES_A_BOX = 20

    def __init__(self, thresholds: Thresholds) -> None:
        super().__init__()
        self.thresholds = thresholds

    def forward(self, regions: Regions) -> Detections:
        images, count, classes = regions.scores.shape
        labels = torch.arange(classes, device=regions.scores.device).repeat(images, count)
        kept = roiserve_ops.select_boxes(
            regions.boxes[:, :, None].expand(-1, -1, classes, -1).flatten(1, 2),
            regions.scores.flatten(1),
            labels,
            iou_threshold=self.thresholds.iou_threshold,
            pre_nms_top_n=self._CANDIDATES_A_BOX * self.thresholds.max_boxes,
            post_nms_top_n=self.thresholds.max_boxes,
            min_score=self.thresholds.min_score,
        )
        return Detections(kept.boxes, kept.scores, kept.indices % classes, kept.counts)


class TwoStageDetector(Detector):
    def __init__(
        self,
        *,
        backbone: Backbone,
        proposals: ProposalNetwork,
        roi_head: nn.Module,
        suppression: Suppression,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.proposals = proposals
        self.roi_head = roi_head
        self.suppression = suppression

    def forward(self, batch: ImageBatch) -> Detections:
        features = self.backbone(batch.pixels)
        proposals = self.proposals(features, batch.sizes)
        regions = self.roi_head(features, proposals, batch.sizes)
        detections: Detections = self.suppression(regions)
        return detections

    def trained_weights(self) -> dict[str, Tensor]:
        """All but the frozen trunk's, which come from the hub."""
        weights = self.state_dict().items()
        return {name: value for name, value in weights if not name.startswith("backbone.trunk.")}
