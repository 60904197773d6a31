"""Mask R-CNN's mask head (He et al., 2017, figure 4)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from roiserve.core.instances import MASKS, ExtraOutput
from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.conv import Conv, Int8Mode, convolution_stack
from roiserve.models.layers.linear import l2_normalise
from roiserve.models.two_stage.instance_heads import InstanceHead, PerRoiNetwork
from roiserve.models.two_stage.pooling import Pooler
from roiserve.spec.rcnn import MaskHeadSpec, RcnnSpec

SharedLayers = Callable[[Tensor], Tensor]
"""Another head's method. As a child module, its weights would be stored twice."""


class MaskHead(InstanceHead):
    """Gives each object a square map of probabilities, which covers its box."""

    def __init__(
        self,
        spec: RcnnSpec,
        settings: MaskHeadSpec,
        maps: Sequence[ShapeSpec],
        res5: SharedLayers | None = None,
    ) -> None:
        """`res5` is a C4 model's, which the box head owns, and which comes first here too."""
        super().__init__()
        self.pool: Pooler = Pooler(spec, settings, maps)
        channels, side = self.pool.channels, settings.bins
        if res5:
            channels, side = 2 * channels, math.ceil(side / 2)
        self.output = ExtraOutput(MASKS, (2 * side, 2 * side))
        predictors = (
            MaskPredictor(channels, settings, len(spec.labels), res5)
            for _ in range(settings.predictors)
        )
        self.predictors = nn.ModuleList(predictors)

    def predict(self, pooled: Tensor, rois: Tensor, labels: Tensor) -> Tensor:
        masks = [predictor(pooled, labels).sigmoid() for predictor in self.predictors]
        return torch.stack(masks).mean(0)


class MaskPredictor(PerRoiNetwork):
    """Turns features [M, C, S, S] into float32 logits [M, 2S, 2S], for each object's own class."""

    def __init__(
        self, channels: int, settings: MaskHeadSpec, classes: int, res5: SharedLayers | None
    ) -> None:
        super().__init__()
        self.res5, self.unit_features = res5, settings.unit_features
        widths = [channels, *settings.widths]
        self.convolutions = convolution_stack(widths, settings.norm_groups)
        # The paper's transposed 2x2 convolution has a stride of 2, so its outputs do not overlap.
        # That is a 1x1 convolution with a set of filters for each of a cell's four quarters.
        outputs = 4 * settings.upsampled_width
        self.upsample = Conv(widths[-1], outputs, 1, relu=True, int8=Int8Mode.INPUT)
        self.logits = nn.Linear(settings.upsampled_width, classes)

    def forward(self, pooled: Tensor, labels: Tensor) -> Tensor:
        if self.res5:
            pooled = self.res5(pooled)
        side, width = pooled.shape[-1], self.logits.in_features
        hidden = self.upsample(self.convolutions(pooled))
        quarters = hidden.permute(0, 2, 3, 1).reshape(-1, side * side * 4, width)
        if self.unit_features:
            quarters = l2_normalise(quarters)
        weights, biases = self.logits.weight[labels], self.logits.bias[labels]
        logits: Tensor = (quarters @ weights[:, :, None]).float() + biases[:, None, None]
        by_cell = logits.reshape(-1, side, side, 2, 2)
        return by_cell.transpose(2, 3).reshape(-1, 2 * side, 2 * side)
