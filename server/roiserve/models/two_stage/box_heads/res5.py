"""The box head of Faster R-CNN on a ResNet's C4 map (He et al., 2016, appendix A)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiserve.models.backbones.resnet import resnet_stage, stage_width
from roiserve.models.layers.conv import Dequantise
from roiserve.models.two_stage.box_heads.fpn_head import PyramidBoxHead
from roiserve.spec import RcnnSpec

_RES5 = 4
REGIONS_PER_CHUNK = 100  # the features of 1,000 would take 800 MB


class Res5BoxHead(PyramidBoxHead):
    """Runs the ResNet's last stage on each region, and averages its cells."""

    def _add_hidden_layers(self, spec: RcnnSpec) -> int:
        self.res5 = resnet_stage(spec.backbone, _RES5)
        self.dequantise = Dequantise()
        return stage_width(spec.backbone, _RES5)

    def roi_features(self, levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
        features_of = super().roi_features
        chunks = torch.split(boxes, REGIONS_PER_CHUNK, dim=1)
        return torch.cat([features_of(levels, chunk) for chunk in chunks], dim=1)

    def hidden_layers(self, pooled: Tensor) -> Tensor:
        return self.run_res5(pooled).mean((2, 3))

    def run_res5(self, pooled: Tensor) -> Tensor:
        """Turns features [M, C, bins, bins] into maps of twice the channels and half the side."""
        maps: Tensor = self.dequantise(self.res5(pooled))
        return maps
