"""R-FCN (Dai et al., 2016): a region's class and box are votes over position-sensitive maps."""

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.boxes import clipped, moved
from roiserve.models.layers import Conv
from roiserve.models.neck import Neck
from roiserve.models.proposals import ProposalNetwork
from roiserve.models.resnet import ResNet50
from roiserve.models.spec import ModelSpec
from roiserve.models.two_stage import Backbone, Regions, Suppression, TwoStageDetector

BINS = 7
_SAMPLES = 2
_DELTA_SCALE = 0.2


class PositionSensitiveHead(nn.Module):
    """Refines each proposal, then classifies the refined box.

    The paper classifies the proposal itself. This order costs the same, and the score then
    describes the box that is reported.
    """

    def __init__(self, width: int, stride: int, classes: int) -> None:
        super().__init__()
        self.stride = stride
        self.box_maps = Conv(width, 4 * BINS**2, 1)
        self.class_maps = Conv(width, (1 + classes) * BINS**2, 1)

    def forward(self, features: Tensor, proposals: roiserve_ops.Selected, sizes: Tensor) -> Regions:
        boxes = clipped(self.refine(features, proposals.boxes), sizes)
        real = (proposals.indices >= 0) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
        probabilities = self.classify(features, boxes).softmax(-1)[..., 1:]
        # A part of an object can win the vote, but it gets little objectness. So the score is a
        # geometric mean of the two, in which the vote counts twice.
        objectness = (proposals.scores.sigmoid() * real)[..., None]
        return Regions(boxes, (probabilities.square() * objectness) ** (1 / 3))

    def refine(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Boxes [N, R, 4] to better boxes, for any class."""
        return moved(boxes, self._vote(self.box_maps(features), boxes) * _DELTA_SCALE)

    def classify(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Boxes [N, R, 4] to logits [N, R, 1 + classes], the background first."""
        return self._vote(self.class_maps(features), boxes)

    def _vote(self, maps: Tensor, boxes: Tensor) -> Tensor:
        images, count, _ = boxes.shape
        image = torch.arange(images, device=boxes.device, dtype=boxes.dtype)
        rows = torch.cat([image.view(-1, 1, 1).expand(-1, count, 1), boxes], -1).flatten(0, 1)
        pooled = roiserve_ops.ps_roi_align(maps.float(), rows, BINS, 1 / self.stride, _SAMPLES)
        return pooled.mean((2, 3)).view(images, count, -1)


def build_rfcn(spec: ModelSpec, trunk: ResNet50) -> TwoStageDetector:
    """All but the trunk is untrained."""
    return TwoStageDetector(
        backbone=Backbone(trunk, Neck()),
        proposals=ProposalNetwork(Neck.WIDTH, Neck.STRIDE, spec.proposals),
        roi_head=PositionSensitiveHead(Neck.WIDTH, Neck.STRIDE, len(spec.labels)),
        suppression=Suppression(spec.thresholds),
    )
