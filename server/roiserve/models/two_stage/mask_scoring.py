"""Mask Scoring R-CNN's head (Huang et al., 2019, section 3.2)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.detector import Detections
from roiserve.models.layers.boxes import boxes_to_rois
from roiserve.models.layers.conv import Conv
from roiserve.models.layers.linear import HiddenLinear
from roiserve.models.layers.suppression import rescore
from roiserve.models.two_stage.instance_heads import PerRoiNetwork, select_instances
from roiserve.models.two_stage.instance_heads.masks import MaskHead
from roiserve.spec.rcnn import MaskScoringSpec, RcnnSpec


class MaskScoring(nn.Module):
    """Multiplies each object's score by its mask's predicted IoU, and sorts them again.

    That decides which objects a call returns, so it needs every object's mask, wanted or not.
    """

    def __init__(self, spec: RcnnSpec, settings: MaskScoringSpec, masks: MaskHead) -> None:
        super().__init__()
        self.min_score = spec.thresholds.min_score
        self.pool, self.predict_masks = masks.pool, masks.predict  # the mask head stays its own
        side = masks.output.shape[0] // 2
        self.predictor = MaskIouPredictor(masks.pool.channels, side, settings, len(spec.labels))
        real_rows = torch.tensor([[self.min_score, spec.thresholds.max_boxes]])
        self.register_buffer("real_rows", real_rows, persistent=False)

    def forward(
        self, levels: Sequence[Tensor], kept: Detections, skips_padding: bool
    ) -> Detections:
        """With `skips_padding`, the shapes inside depend on the data."""
        rois, labels = boxes_to_rois(kept.boxes), kept.labels.flatten()
        if skips_padding:
            rows = select_instances(kept.scores, self.get_buffer("real_rows"))
            ious = rois.new_zeros(rois.shape[0])
            if torch.compiler.is_exporting() or len(rows):
                ious[rows] = self._predict_ious(levels, rois[rows], labels[rows])
        else:
            ious = self._predict_ious(levels, rois, labels)
        return rescore(kept, kept.scores * ious.view_as(kept.scores), self.min_score)

    def _predict_ious(self, levels: Sequence[Tensor], rois: Tensor, labels: Tensor) -> Tensor:
        pooled = self.pool(levels, rois)
        ious: Tensor = self.predictor(pooled, self.predict_masks(pooled, rois, labels), labels)
        return ious


class MaskIouPredictor(PerRoiNetwork):
    """Turns features [M, C, S, S] and masks [M, 2S, 2S] into float32 IoUs [M]."""

    def __init__(self, channels: int, side: int, settings: MaskScoringSpec, classes: int) -> None:
        super().__init__()
        *plain, last = pairwise([channels + 1, *settings.widths])
        self.convolutions = nn.Sequential(
            *(Conv(*pair, 3, relu=True) for pair in plain), Conv(*last, 3, stride=2, relu=True)
        )
        widths = [settings.widths[-1] * (side // 2) ** 2, *settings.hidden_widths]
        self.hidden = nn.ModuleList(HiddenLinear(*pair) for pair in pairwise(widths))
        self.ious = nn.Linear(widths[-1], classes)

    def forward(self, pooled: Tensor, masks: Tensor, labels: Tensor) -> Tensor:
        small_masks = functional.max_pool2d(masks[:, None], 2).to(pooled.dtype)
        both = torch.cat([pooled, small_masks], dim=1).contiguous(memory_format=torch.channels_last)
        hidden = self.convolutions(both).flatten(1)
        for layer in self.hidden:
            hidden = layer(hidden).relu_()
        ious: Tensor = self.ious(hidden).float()
        return ious.gather(1, labels[:, None])[:, 0]
