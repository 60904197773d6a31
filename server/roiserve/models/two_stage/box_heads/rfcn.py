"""R-FCN (Dai et al., 2016): a region's class and box are votes over position-sensitive maps."""

import torch
from torch import Tensor

import roiserve_ops
from roiserve.models.layers.boxes import boxes_to_rois
from roiserve.models.layers.conv import Conv
from roiserve.models.two_stage.box_heads.base import BINS, SAMPLING_RATIO, RefineThenClassifyHead

SAMPLES_PER_PART = 4


class PositionSensitiveHead(RefineThenClassifyHead):
    """R-FCN's head: each of a region's bins reads its own score maps, and the bins vote."""

    def __init__(self, width: int, stride: int, classes: int) -> None:
        super().__init__(stride)
        self.box_maps = Conv(width, 4 * BINS**2, 1)
        self.class_maps = Conv(width, (1 + classes) * BINS**2, 1)

    def deltas(self, features: Tensor, boxes: Tensor) -> Tensor:
        return _vote(self._pool(self.box_maps(features), boxes), boxes)

    def classify(self, features: Tensor, boxes: Tensor) -> Tensor:
        return _vote(self._pool(self.class_maps(features), boxes), boxes)

    def output_layers(self) -> list[str]:
        return ["box_maps", "class_maps"]

    def _pool(self, maps: Tensor, boxes: Tensor) -> Tensor:
        return roiserve_ops.ps_roi_align(
            maps.float(), boxes_to_rois(boxes), BINS, self.scale, SAMPLING_RATIO
        )


class DeformableHead(PositionSensitiveHead):
    """Deformable R-FCN's head, whose bins move before they vote (Dai et al., 2017, figure 4)."""

    def __init__(self, width: int, stride: int, classes: int) -> None:
        super().__init__(width, stride, classes)
        self.offset_maps = Conv(width, 2 * BINS**2, 1)

    def classify(self, features: Tensor, boxes: Tensor) -> Tensor:
        offsets = self._pool(self.offset_maps(features), boxes)
        maps = self.class_maps(features).float()
        pooled = roiserve_ops.deform_ps_roi_pool(
            maps,
            boxes_to_rois(boxes),
            offsets,
            BINS,
            self.scale,
            samples_per_part=SAMPLES_PER_PART,
        )
        return _vote(pooled, boxes)

    def output_layers(self) -> list[str]:
        return ["offset_maps", *super().output_layers()]


def _vote(pooled: Tensor, boxes: Tensor) -> Tensor:
    return torch.unflatten(pooled.mean((2, 3)), 0, boxes.shape[:2])
