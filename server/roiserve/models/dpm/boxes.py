"""From scored windows to boxes in the image."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.detector import Detections
from roiserve.models.dpm.scores import Windows
from roiserve.models.layers.boxes import clip_boxes, is_large_enough
from roiserve.spec import DpmSpec


class DpmPostprocessor(nn.Module):
    """Suppresses the windows, corrects those that are left, and suppresses again."""

    sizes: Tensor

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec, components = spec, spec.components
        sizes = torch.tensor([component.window for component in components])
        self.register_buffer("sizes", sizes, persistent=False)
        if spec.box_regression:
            inputs = 2 * len(components[0].anchors) + 3
            self.regression = nn.Parameter(torch.zeros(len(components), 4, inputs))
            """x1, y1, x2 and y2 from the root's x and y, then each part's, and then 1."""

    def forward(
        self, windows: Windows, part_centres: Callable[[Windows], Tensor], size: Tensor
    ) -> Detections:
        """`size` is [1, 2], and the result is a batch of one."""
        ends = windows.corners + self.sizes[windows.components] * windows.steps
        unclipped = torch.cat([windows.corners.flip(1), ends.flip(1)], 1)[None]
        inside = clip_boxes(unclipped, size)
        scores = windows.margins.sigmoid()
        kept = self._select(unclipped if self.spec.origin == "opencv" else inside, scores)
        chosen = kept.indices[0].clamp(min=0)
        boxes = inside[0, chosen]
        if self.spec.box_regression:
            windows = Windows(*(field[chosen] for field in windows))
            root = (windows.corners + ends[chosen])[:, None] / 2
            centres = torch.cat([root, part_centres(windows)], 1).flip(2)
            boxes = _regress_boxes(boxes, centres, self.regression[windows.components])
            kept = self._select(clip_boxes(boxes[None], size), kept.scores[0])
            boxes = kept.boxes[0]
        return Detections(boxes[None], kept.scores, torch.zeros_like(kept.indices), kept.counts)

    def _select(self, boxes: Tensor, scores: Tensor) -> roiserve_ops.Selected:
        limits = self.spec.thresholds
        return roiserve_ops.select_boxes(
            boxes,
            scores * is_large_enough(boxes, 1),
            iou_threshold=limits.iou_threshold,
            pre_nms_top_n=len(scores),
            post_nms_top_n=limits.max_boxes,
            min_score=limits.min_score,
            by_cover=True,
        )


def _regress_boxes(boxes: Tensor, centres: Tensor, weights: Tensor) -> Tensor:
    """Section 7.1's regression. `centres` are [boxes, 1 + parts, 2] as x and y."""
    sides = boxes[:, 2:] - boxes[:, :2] - 1  # it was fitted on corners that count whole pixels
    offsets = (centres - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2) / sides[:, None]
    shifts = (weights[..., :-1] * offsets.flatten(1)[:, None]).sum(2) + weights[..., -1]
    return boxes + shifts * sides.repeat(1, 2)
