"""The mask head that we train. It takes a sixteenth of the work of Mask R-CNN's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import roiserve_ops
from roiserve.core.instances import MASKS, ExtraOutput
from roiserve.models.backbones.single_level_neck import MaskNeck, NeckMaps
from roiserve.models.layers.conv import Conv
from roiserve.models.two_stage.instance_heads import InstanceHead, PerRoiNetwork

MASK_SIZE = 28


class LightMaskHead(InstanceHead):
    """Gives each object a square map of probabilities, which covers its box."""

    output = ExtraOutput(MASKS, (MASK_SIZE, MASK_SIZE))

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.pool = _pool_fine_map
        self.predictor = _UNet(MaskNeck.FINE_WIDTH, classes)

    def predict(self, pooled: Tensor, rois: Tensor, labels: Tensor) -> Tensor:
        probabilities: Tensor = self.predictor(pooled, labels).sigmoid()
        return probabilities

    def logits(self, features: NeckMaps, rois: Tensor, labels: Tensor) -> Tensor:
        """Gives float32 [M, MASK_SIZE, MASK_SIZE] for ROIs [M, 5], in pixels of the canvas."""
        logits: Tensor = self.predictor(self.pool(features, rois), labels)
        return logits


def _pool_fine_map(features: NeckMaps, rois: Tensor) -> Tensor:
    scale = 1 / MaskNeck.FINE_STRIDE
    return roiserve_ops.roi_align(features.fine, rois, MASK_SIZE, scale, 1, aligned=True)


class _UNet(PerRoiNetwork):
    """Turns features [M, C, MASK_SIZE, MASK_SIZE] into float32 logits, for each object's own class.

    Its coarsest level sees the whole box, and so can tell the object from a neighbour in it.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.zeros(width, MASK_SIZE, MASK_SIZE))
        self.to_half = Conv(width, 96, 3, 2, relu=True)
        self.to_quarter = nn.Sequential(
            Conv(96, 128, 3, 2, relu=True),
            Conv(128, 128, 3, relu=True),
            Conv(128, 128, 3, relu=True),
            Conv(128, 96, 1),
        )
        self.at_half = nn.Sequential(Conv(96, 64, 3, relu=True), Conv(64, 32, 1))
        self.skip = Conv(width, 32, 1)
        self.at_full = nn.Sequential(Conv(32, 32, 3, relu=True), Conv(32, 32, 3, relu=True))
        self.logits = nn.Linear(32, classes)

    def forward(self, pooled: Tensor, labels: Tensor) -> Tensor:
        full = pooled + self.position.to(pooled.dtype)
        half = self.to_half(full)
        half = self.at_half((half + _upsample_2x(self.to_quarter(half))).relu())
        full = self.at_full((self.skip(full) + _upsample_2x(half)).relu())
        weights, biases = self.logits.weight[labels].float(), self.logits.bias[labels].float()
        logits: Tensor = (full.float() * weights[:, :, None, None]).sum(1) + biases[:, None, None]
        return logits


def _upsample_2x(maps: Tensor) -> Tensor:
    doubled: Tensor = functional.interpolate(maps, scale_factor=2)
    return doubled
