"""Keypoint R-CNN's head (He et al., 2017, section 5)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.core.instances import KEYPOINTS, ExtraOutput
from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.conv import convolution_stack
from roiserve.models.two_stage.instance_heads import InstanceHead, PerRoiNetwork
from roiserve.models.two_stage.instance_heads.peaks import PeakSearch
from roiserve.models.two_stage.pooling import Pooler
from roiserve.spec.rcnn import KeypointHeadSpec, RcnnSpec


class KeypointHead(InstanceHead):
    """Gives each object's keypoints as x, y and score, in pixels of the resized image."""

    def __init__(
        self, spec: RcnnSpec, settings: KeypointHeadSpec, maps: Sequence[ShapeSpec]
    ) -> None:
        super().__init__()
        self.output = ExtraOutput(KEYPOINTS, (settings.keypoints, 3))
        self.pool: Pooler = Pooler(spec, settings, maps)
        self.predictor = KeypointPredictor(self.pool.channels, settings)
        self.peaks = PeakSearch()
        self.normalises = spec.conventions.normalises_keypoints

    def predict(self, pooled: Tensor, rois: Tensor, labels: Tensor) -> Tensor:
        heatmaps = self.predictor(pooled)
        corners = rois[:, 1:3]
        sides = (rois[:, 3:] - corners).clamp(min=1)
        pixels, scores = self.peaks(heatmaps, sides.ceil())
        points = corners[:, None] + (pixels + 0.5) * (sides / sides.ceil())[:, None]
        if self.normalises:
            scores = 1 / (heatmaps.flatten(2) - scores[..., None]).exp().sum(-1)
        return torch.cat([points, scores[..., None]], dim=-1)


class KeypointPredictor(PerRoiNetwork):
    """Turns features [M, C, S, S] into float32 heatmaps of logits [M, keypoints, 4S, 4S]."""

    def __init__(self, channels: int, settings: KeypointHeadSpec) -> None:
        super().__init__()
        widths = [channels, *settings.widths]
        self.convolutions = convolution_stack(widths, settings.norm_groups)
        self.upsample = nn.ConvTranspose2d(widths[-1], settings.keypoints, 4, stride=2, padding=1)

    def forward(self, pooled: Tensor) -> Tensor:
        coarse = self.upsample(self.convolutions(pooled)).float()
        heatmaps: Tensor = functional.interpolate(coarse, scale_factor=2, mode="bilinear")
        return heatmaps
