"""What the ROI heads that we train have in common."""

from torch import Tensor, nn

import roiserve_ops
from roiserve.models.layers.boxes import apply_deltas, clip_boxes
from roiserve.models.two_stage.detector import RoiPredictions

BINS = 7
SAMPLING_RATIO = 2
DELTA_SCALE = 0.2


class RefineThenClassifyHead(nn.Module):
    """Refines each proposal, then classifies the refined box.

    The papers classify the proposal itself. This order costs the same, and the score then
    describes the box that is reported.
    """

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.scale = 1 / stride

    def forward(
        self, features: Tensor, proposals: roiserve_ops.Selected, sizes: Tensor
    ) -> RoiPredictions:
        boxes = clip_boxes(self.refine(features, proposals.boxes), sizes)
        real = (proposals.indices >= 0) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
        probabilities = self.classify(features, boxes).softmax(-1)[..., 1:]
        # A part of an object can win the vote, but it gets little objectness. So the score is a
        # geometric mean of the two, in which the vote counts twice.
        objectness = (proposals.scores.sigmoid() * real)[..., None]
        return RoiPredictions(boxes[:, :, None], (probabilities.square() * objectness) ** (1 / 3))

    def refine(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Regresses boxes [N, R, 4] towards their objects, whatever the class."""
        return apply_deltas(boxes, self.deltas(features, boxes) * DELTA_SCALE)

    def deltas(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Predicts float32 deltas [N, R, 4] for boxes [N, R, 4]."""
        raise NotImplementedError

    def classify(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Predicts float32 logits [N, R, 1 + classes] for boxes [N, R, 4], background first."""
        raise NotImplementedError

    def output_layers(self) -> list[str]:
        """The layers that should start out small. The last gives the logits."""
        raise NotImplementedError
