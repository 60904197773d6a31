"""Mask R-CNN's mask head (He et al., 2017, figure 4)."""

import torch
from torch import Tensor, nn

from roiserve.core.instances import MASKS, ExtraOutput
from roiserve.models.layers.conv import Conv, Int8, convolution_stack
from roiserve.models.two_stage.instance_heads import InstanceHead, RegionNetwork
from roiserve.models.two_stage.pooling import Pooler
from roiserve.spec.imported import ImportedSpec, MaskLayers


class MaskHead(InstanceHead):
    """Gives each object a square map of probabilities, which covers its box."""

    def __init__(self, spec: ImportedSpec, settings: MaskLayers) -> None:
        super().__init__()
        self.output = ExtraOutput(MASKS, (2 * settings.bins, 2 * settings.bins))
        self.pool: Pooler = Pooler(spec, settings)
        predictors = (MaskPredictor(spec, settings) for _ in range(settings.predictors))
        self.predictors = nn.ModuleList(predictors)

    def predict(self, pooled: Tensor, rois: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([one(pooled, labels).sigmoid() for one in self.predictors]).mean(0)


class MaskPredictor(RegionNetwork):
    """Turns features [M, C, S, S] into float32 logits [M, 2S, 2S], for each object's own class."""

    def __init__(self, spec: ImportedSpec, settings: MaskLayers) -> None:
        super().__init__()
        widths = [spec.backbone.channels, *settings.widths]
        self.convolutions = convolution_stack(widths, settings.norm_groups)
        # The paper's transposed 2x2 convolution has a stride of 2, so its outputs do not overlap.
        # That is a 1x1 convolution with a set of filters for each of a cell's four quarters.
        outputs = 4 * settings.upsampled_width
        self.upsample = Conv(widths[-1], outputs, 1, relu=True, int8=Int8.INPUT)
        self.logits = nn.Linear(settings.upsampled_width, len(spec.labels))

    def forward(self, pooled: Tensor, labels: Tensor) -> Tensor:
        side, width = pooled.shape[-1], self.logits.in_features
        hidden = self.upsample(self.convolutions(pooled))
        quarters = hidden.permute(0, 2, 3, 1).reshape(-1, side * side * 4, width)
        weights, biases = self.logits.weight[labels], self.logits.bias[labels]
        logits: Tensor = (quarters @ weights[:, :, None]).float() + biases[:, None, None]
        by_cell = logits.reshape(-1, side, side, 2, 2)
        return by_cell.transpose(2, 3).reshape(-1, 2 * side, 2 * side)
