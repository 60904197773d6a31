"""RetinaNet (Lin et al., 2017), a one-stage detector on a feature pyramid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.backbones.base import Backbone, ShapeSpec
from roiserve.models.detector import Detections, Detector, ImageBatch
from roiserve.models.layers.anchors import AnchorGenerator, flatten_by_anchor
from roiserve.models.layers.boxes import (
    apply_deltas,
    clamp_log_scale,
    clip_boxes,
    gather_rows,
    is_large_enough,
)
from roiserve.models.layers.conv import Conv, Int8Mode, convolution_stack
from roiserve.models.layers.suppression import Candidates, NonMaxSuppression
from roiserve.spec import RetinaNetSpec


class RetinaNet(Detector):
    """Runs a backbone, scores every anchor for every class, and suppresses the best."""

    def __init__(self, spec: RetinaNetSpec, backbone: Backbone, maps: Sequence[ShapeSpec]) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = RetinaNetHead(spec, maps)
        self.suppression = NonMaxSuppression.from_spec(spec)
        self.min_side, self.clips_after_nms = (
            spec.proposals.min_side,
            spec.conventions.clips_after_nms,
        )

    def forward(self, batch: ImageBatch) -> Detections:
        return self.detect(self.backbone(batch.pixels), batch)

    def detect(self, levels: Sequence[Tensor], batch: ImageBatch) -> Detections:
        """Finds the objects in the backbone's maps of the batch."""
        boxes, scores, labels = self.head(levels, batch.pixels.shape[2:])
        if not self.clips_after_nms:
            boxes = clip_boxes(boxes, batch.sizes)
        scores = scores * is_large_enough(boxes, self.min_side)
        if batch.class_mask is not None:
            scores = scores * batch.class_mask.gather(1, labels)
        kept: Detections = self.suppression(Candidates(boxes, scores, labels), batch.sizes)
        return kept


class RetinaNetHead(nn.Module):
    """Two towers of convolutions, for classes and for boxes, which all the levels share."""

    def __init__(self, spec: RetinaNetSpec, maps: Sequence[ShapeSpec]) -> None:
        super().__init__()
        self.classes, self.candidates_per_level = len(spec.labels), spec.proposals.pre_nms_top_n
        self.min_log_scale = spec.conventions.min_log_scale
        self.anchors = AnchorGenerator(spec, [level.stride for level in maps])
        widths, anchors = [maps[0].channels, *spec.head.widths], self.anchors.per_cell
        self.class_tower = convolution_stack(widths, spec.head.norm_groups)
        self.box_tower = convolution_stack(widths, spec.head.norm_groups)
        self.logits = Conv(widths[-1], anchors * self.classes, 3, int8=Int8Mode.INPUT)
        self.deltas = Conv(widths[-1], anchors * 4, 3)

    def forward(self, levels: Sequence[Tensor], canvas: Sequence[int]) -> Candidates:
        """Gives each level's best pairs of an anchor and a class. The boxes are not clipped."""
        by_level = [self._candidates(level, index, canvas) for index, level in enumerate(levels)]
        return Candidates(*(torch.cat(field, dim=1) for field in zip(*by_level, strict=True)))

    def _candidates(self, level: Tensor, index: int, canvas: Sequence[int]) -> Candidates:
        logits = flatten_by_anchor(self.logits(self.class_tower(level)), self.classes)
        best_logits, rows, labels = _top_pairs(logits, self.candidates_per_level)
        deltas = gather_rows(flatten_by_anchor(self.deltas(self.box_tower(level)), 4), rows)
        anchors = self.anchors(index, level.shape[2:], canvas)[rows]
        boxes = apply_deltas(anchors, clamp_log_scale(deltas.float(), self.min_log_scale))
        return Candidates(boxes, best_logits.sigmoid(), labels)


def _top_pairs(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best `count` of logits [N, M, classes], with their rows and classes, each [N, count].

    They all lie in the `count` rows with the highest maxima, so only those rows are searched.
    If there are too few, the rest are minus infinity.
    """
    anchors, classes = logits.shape[1:]
    maxima = functional.pad(logits.amax(2).float(), (0, count), value=-math.inf)
    _, rows = maxima.topk(count, sorted=False)
    is_padding, rows = rows >= anchors, rows.clamp(max=anchors - 1)
    searched = gather_rows(logits, rows).float().masked_fill(is_padding[..., None], -math.inf)
    best, pairs = searched.flatten(1).topk(count, sorted=False)
    return best, rows.gather(1, pairs // classes), pairs % classes
