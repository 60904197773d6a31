"""Faster R-CNN's box head on a feature pyramid (Lin et al., 2017, section 4.2)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.boxes import (
    apply_deltas,
    boxes_to_rois,
    clamp_log_scale,
    clip_boxes,
    is_large_enough,
)
from roiserve.models.layers.conv import convolution_stack
from roiserve.models.layers.linear import HiddenLinear
from roiserve.models.two_stage.detector import RoiPredictions
from roiserve.models.two_stage.pooling import Pooler
from roiserve.spec.imported import DeltaWeights, RcnnSpec


class PyramidBoxHead(nn.Module):
    """Classifies each proposal, and gives it a box for each class."""

    delta_weights: Tensor

    def __init__(
        self, spec: RcnnSpec, maps: Sequence[ShapeSpec], delta_weights: DeltaWeights
    ) -> None:
        super().__init__()
        settings, self.conventions = spec.roi_head, spec.conventions
        self.pool, self.classes = Pooler(spec, settings, maps), len(spec.labels)
        self.register_buffer("delta_weights", torch.tensor(delta_weights), persistent=False)
        channels = [self.pool.channels, *[settings.convolution_width] * settings.convolutions]
        self.convolutions = convolution_stack(channels, settings.norm_groups)
        self.flatten: nn.Module = nn.Flatten()
        widths = [channels[-1] * settings.bins**2, *settings.hidden_widths]
        self.hidden = nn.ModuleList(HiddenLinear(*pair) for pair in pairwise(widths))
        self.logits = nn.Linear(widths[-1], 1 + self.classes + settings.unused_classes)
        self.deltas = nn.Linear(widths[-1], 4 * self.classes)

    def forward(
        self, levels: Sequence[Tensor], proposals: roiserve_ops.Selected, sizes: Tensor
    ) -> RoiPredictions:
        logits, deltas = self.predict(
            self.pool(levels, boxes_to_rois(proposals.boxes)), sizes.shape[0]
        )
        boxes = self.refine(proposals.boxes, deltas, sizes)
        return self.predictions(boxes, logits.softmax(-1), proposals)

    def predict(self, pooled: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """Gives logits [N, R, 1 + all classes], background first, and deltas [N, R, classes, 4]."""
        hidden = self.flatten(self.convolutions(pooled))
        for layer in self.hidden:
            hidden = layer(hidden).relu_()
        hidden = hidden.unflatten(0, (images, -1))
        return self.logits(hidden).float(), self.deltas(hidden).float().unflatten(2, (-1, 4))

    def refine(self, boxes: Tensor, deltas: Tensor, sizes: Tensor) -> Tensor:
        """Moves boxes [N, R, 4] by deltas [N, R, any, 4], and clips them to their images."""
        deltas = clamp_log_scale(deltas / self.delta_weights, self.conventions.min_log_scale)
        return clip_boxes(apply_deltas(boxes[:, :, None], deltas), sizes)

    def predictions(
        self, boxes: Tensor, probabilities: Tensor, proposals: roiserve_ops.Selected
    ) -> RoiPredictions:
        """Drops the classes that have no label, and zeroes the scores of padding and tiny boxes."""
        is_real = is_large_enough(boxes, self.conventions.min_side_before_nms)
        is_real = is_real & (proposals.indices >= 0)[..., None]
        return RoiPredictions(boxes, probabilities[..., 1 : 1 + self.classes] * is_real)
