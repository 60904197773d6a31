"""The light head (Li et al., 2017) of the Faster R-CNNs that we train."""

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.layers.boxes import boxes_to_rois
from roiserve.models.layers.conv import Conv
from roiserve.models.layers.linear import HiddenLinear
from roiserve.models.two_stage.box_heads.base import BINS, SAMPLING_RATIO, RefineThenClassifyHead


class _Branch(nn.Module):
    """Fully connected layers on pooled maps, which are thin so that the first layer is small."""

    def __init__(self, width: int, thin: int, outputs: int) -> None:
        super().__init__()
        hidden = 8 * thin
        self.thin = Conv(width, thin, 1)
        self.hidden = nn.Sequential(
            HiddenLinear(thin * BINS**2, hidden), nn.ReLU(), HiddenLinear(hidden, hidden), nn.ReLU()
        )
        self.output = nn.Linear(hidden, outputs)

    def forward(self, features: Tensor, boxes: Tensor, scale: float) -> Tensor:
        maps, rows = self.thin(features), boxes_to_rois(boxes)
        pooled = roiserve_ops.roi_align(maps, rows, BINS, scale, SAMPLING_RATIO, aligned=True)
        outputs: Tensor = self.output(self.hidden(pooled.flatten(1)))
        return torch.unflatten(outputs.float(), 0, boxes.shape[:2])


class LightHead(RefineThenClassifyHead):
    """Predicts a region's box and class with two branches of fully connected layers."""

    def __init__(self, width: int, stride: int, classes: int) -> None:
        super().__init__(stride)
        self.boxes = _Branch(width, 32, 4)
        self.classes = _Branch(width, 64, 1 + classes)

    def deltas(self, features: Tensor, boxes: Tensor) -> Tensor:
        return self.boxes.forward(features, boxes, self.scale)

    def classify(self, features: Tensor, boxes: Tensor) -> Tensor:
        return self.classes.forward(features, boxes, self.scale)

    def output_layers(self) -> list[str]:
        return ["boxes.output", "classes.output"]
