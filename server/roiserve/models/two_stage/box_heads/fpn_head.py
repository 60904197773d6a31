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
from roiserve.models.layers.linear import HiddenLinear, l2_normalise
from roiserve.models.two_stage.detector import RoiPredictions
from roiserve.models.two_stage.pooling import DeformablePooler, Pooler
from roiserve.spec.rcnn import DeltaWeights, RcnnSpec


class PyramidBoxHead(nn.Module):
    """Classifies each proposal, and gives it a box for each class."""

    delta_weights: Tensor

    def __init__(
        self, spec: RcnnSpec, maps: Sequence[ShapeSpec], delta_weights: DeltaWeights
    ) -> None:
        super().__init__()
        settings, self.conventions = spec.roi_head, spec.conventions
        self.scoring, self.unit_features = settings.scoring, settings.unit_features
        self.classes, pooler = len(spec.labels), Pooler(spec, settings, maps)
        self.pool: Pooler | DeformablePooler = pooler
        if settings.deformable_pooling:
            self.pool = DeformablePooler(pooler, settings.deformable_pooling)
        self.register_buffer("delta_weights", torch.tensor(delta_weights), persistent=False)
        width = self._add_hidden_layers(spec)
        self.logits = nn.Linear(width, 1 + self.classes + settings.unused_classes)
        self.deltas = nn.Linear(width, 4 if settings.shared_deltas else 4 * self.classes)

    def _add_hidden_layers(self, spec: RcnnSpec) -> int:
        """Returns the width of the last."""
        settings = spec.roi_head
        channels = [self.pool.channels, *[settings.convolution_width] * settings.convolutions]
        self.convolutions = convolution_stack(channels, settings.norm_groups)
        self.flatten: nn.Module = nn.Flatten()
        widths = [channels[-1] * settings.bins**2, *settings.hidden_widths]
        self.hidden = nn.ModuleList(HiddenLinear(*pair) for pair in pairwise(widths))
        return widths[-1]

    def forward(
        self, levels: Sequence[Tensor], proposals: roiserve_ops.Selected, sizes: Tensor
    ) -> RoiPredictions:
        return self.classify_and_refine(
            self.roi_features(levels, proposals.boxes), proposals, sizes
        )

    def classify_and_refine(
        self, features: Tensor, proposals: roiserve_ops.Selected, sizes: Tensor
    ) -> RoiPredictions:
        logits, deltas = self.predict(features)
        boxes = self.refine(proposals.boxes, deltas, sizes)
        return self.predictions(boxes, self.probabilities(logits), proposals)

    def roi_features(self, levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """Turns boxes [N, R, 4] into a vector of features each: [N, R, width]."""
        hidden = self.hidden_layers(self.pool(levels, boxes_to_rois(boxes)))
        return torch.unflatten(hidden, 0, (boxes.shape[0], -1))

    def hidden_layers(self, pooled: Tensor) -> Tensor:
        """Turns features [M, C, bins, bins] into [M, width]."""
        hidden: Tensor = self.flatten(self.convolutions(pooled))
        for layer in self.hidden:
            hidden = layer(hidden).relu_()
        return hidden

    def predict(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Gives logits [N, R, 1 + all classes] and deltas [N, R, classes or 1, 4]."""
        logits = self.logits(l2_normalise(hidden) if self.unit_features else hidden)
        return logits.float(), self.deltas(hidden).float().unflatten(2, (-1, 4))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Scores the classes [..., all classes], from logits whose first is the background's."""
        background, classes = logits[..., :1], logits[..., 1:]
        if self.scoring == "sigmoid":
            return classes.sigmoid()
        if self.scoring == "seesaw":  # Wang et al., 2021, section 3.2
            return classes.softmax(-1) * (-background).sigmoid()
        return logits.softmax(-1)[..., 1:]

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
        return RoiPredictions(boxes, probabilities[..., : self.classes] * is_real)
