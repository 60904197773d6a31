"""From scores on the mosaic to boxes in the image."""

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.batch import upload
from roiserve.models.boxes import clipped, has_sides
from roiserve.models.detector import Detections
from roiserve.models.dpm.layout import REACH, Layout
from roiserve.models.dpm.scoring import Responses, Scores
from roiserve.models.spec import DpmSpec

_CANDIDATES = 4096


class WindowSelection(nn.Module):
    """Suppresses the windows, corrects those that are left, and suppresses again."""

    windows: Tensor
    anchors: Tensor

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec, components = spec, spec.components
        for name, field in (("windows", "window"), ("anchors", "anchors")):
            values = torch.tensor([getattr(one, field) for one in components])
            self.register_buffer(name, values, persistent=False)
        if spec.box_regression:
            inputs = 2 * len(components[0].anchors) + 3
            self.regression = nn.Parameter(torch.zeros(len(components), 4, inputs))
            """x1, y1, x2 and y2 from the root's x and y, then each part's, and then 1."""

    def forward(
        self, scores: Scores, responses: Responses, layout: Layout, size: Tensor
    ) -> Detections:
        """`size` is [1, 2], and the result is a batch of one."""
        count = min(max(_CANDIDATES, self.spec.thresholds.max_boxes), scores.margins.numel())
        margins, best = scores.margins.flatten().topk(count, sorted=False)
        rows, columns = scores.levels.shape
        components, cells = best // (rows * columns), best % (rows * columns)
        places = torch.stack([cells // columns, cells % columns], 1)
        levels = self._origins_and_steps(layout, size.device)[scores.levels.flatten()[cells]]
        corners = (places - levels[:, :2]) * levels[:, 2:]
        ends = corners + self.windows[components] * levels[:, 2:]
        windows = torch.cat([corners.flip(1), ends.flip(1)], 1)[None]
        inside = clipped(windows, size)
        kept = self._select(windows if self.spec.origin == "opencv" else inside, margins.sigmoid())
        chosen = kept.indices[0].clamp(min=0)
        boxes = inside[0, chosen]
        if self.spec.box_regression:
            cells = self._part_centres(scores, responses, components[chosen], places[chosen])
            centres = corners[chosen, None] + cells * levels[chosen, None, 2:]
            root = (corners + ends)[chosen, None] / 2
            weights = self.regression[components[chosen]]
            boxes = _corrected(boxes, torch.cat([root, centres], 1).flip(2), weights)
            kept = self._select(clipped(boxes[None], size), kept.scores[0])
            boxes = kept.boxes[0]
        return Detections(boxes[None], kept.scores, torch.zeros_like(kept.indices), kept.counts)

    def _origins_and_steps(self, layout: Layout, device: torch.device) -> Tensor:
        """[levels, 3]: the row and column of the image's corner, and the pixels in a cell."""
        cell, octave = self.spec.cell_size, self.spec.levels_an_octave
        rows = [(top - 1, left - 1, cell * 2 ** (k / octave)) for k, _, top, left in layout.levels]
        return upload(torch.tensor(rows), device)

    def _select(self, boxes: Tensor, scores: Tensor) -> roiserve_ops.Selected:
        limits = self.spec.thresholds
        return roiserve_ops.select_boxes(
            boxes,
            scores * has_sides(boxes, 1),
            iou_threshold=limits.iou_threshold,
            pre_nms_top_n=len(scores),
            post_nms_top_n=limits.max_boxes,
            min_score=limits.min_score,
            by_cover=True,
        )

    def _part_centres(
        self, scores: Scores, responses: Responses, components: Tensor, places: Tensor
    ) -> Tensor:
        """[boxes, parts, 2] as y and x, in roots' cells from the window's corner.

        Finding the moves again for a few boxes is cheaper than keeping them for every cell.
        """
        anchors = self.anchors[components]
        parts = anchors.shape[1]
        channels = components[:, None] * parts + torch.arange(parts, device=places.device)
        steps = torch.arange(-REACH, REACH + 1, device=places.device)
        moves = torch.cartesian_prod(steps, steps)
        y, x = ((2 * places[:, None] + anchors)[:, :, None] + moves).unbind(3)
        rows, columns, _ = responses.parts.shape
        found = responses.parts[y.clamp(0, rows - 1), x.clamp(0, columns - 1), channels[..., None]]
        dy, dx = -moves.T.float()
        paid = scores.costs[channels] @ torch.stack([dx * dx, dx, dy * dy, dy])
        placed = (anchors + moves[(found - paid).argmax(2)]).unbind(2)
        halves = [(at + side / 2) / 2 for at, side in zip(placed, self.spec.part_size, strict=True)]
        return torch.stack(halves, 2)


def _corrected(boxes: Tensor, centres: Tensor, weights: Tensor) -> Tensor:
    """Section 7.1's regression. `centres` are [boxes, 1 + parts, 2] as x and y."""
    sides = boxes[:, 2:] - boxes[:, :2] - 1  # it was fitted on corners that count whole pixels
    offsets = (centres - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2) / sides[:, None]
    shifts = (weights[..., :-1] * offsets.flatten(1)[:, None]).sum(2) + weights[..., -1]
    return boxes + shifts * sides.repeat(1, 2)
