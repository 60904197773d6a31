"""Faster R-CNN (Ren et al., 2015): a region's class and box come from fully connected layers."""

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.boxes import as_rows
from roiserve.models.layers import Conv
from roiserve.models.refining import BINS, SAMPLES, RefiningHead


class _Branch(nn.Module):
    """Pools thin maps (Li et al., 2017), which keeps the first layer small enough to ship."""

    def __init__(self, width: int, thin: int, outputs: int) -> None:
        super().__init__()
        hidden = 8 * thin
        self.thin = Conv(width, thin, 1)
        self.hidden = nn.Sequential(
            nn.Linear(thin * BINS**2, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.output = nn.Linear(hidden, outputs)

    def forward(self, features: Tensor, boxes: Tensor, scale: float) -> Tensor:
        maps, rows = self.thin(features), as_rows(boxes)
        pooled = roiserve_ops.roi_align(maps, rows, BINS, scale, SAMPLES, aligned=True)
        outputs: Tensor = self.output(self.hidden(pooled.flatten(1)))
        return torch.unflatten(outputs.float(), 0, boxes.shape[:2])


class FullyConnectedHead(RefiningHead):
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
