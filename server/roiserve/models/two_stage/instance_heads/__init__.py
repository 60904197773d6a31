"""The heads that describe each kept object further, as with a mask or keypoints."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from roiserve.core.instances import ExtraOutput
from roiserve.models.detector import Detections
from roiserve.models.layers.boxes import boxes_to_rois


class InstanceHead(nn.Module):
    """Runs after suppression, on the objects that are kept. A subclass gives all three below."""

    output: ExtraOutput
    pool: Callable[[Any, Tensor], Tensor]
    """Takes all that `predict` needs from the backbone's features, for ROIs [M, 5]: [M, ...]."""

    def predict(self, pooled: Tensor, rois: Tensor, labels: Tensor) -> Tensor:
        """Gives float32 [M, *output.shape], for M objects' ROIs [M, 5] and classes [M]."""
        raise NotImplementedError

    def forward(self, features: Any, kept: Detections, row_limits: Tensor | None) -> Tensor:
        """Gives float32 [N, K, *output.shape]. Rows outside the limits may hold anything."""
        rois, labels = boxes_to_rois(kept.boxes), kept.labels.flatten()
        if row_limits is None:
            values = self.predict(self.pool(features, rois), rois, labels)
        else:
            rows = select_instances(kept.scores, row_limits)
            values = rois.new_zeros(rois.shape[0], *self.output.shape)
            if torch.compiler.is_exporting() or len(rows):
                rois, labels = rois[rows], labels[rows]
                values[rows] = self.predict(self.pool(features, rois), rois, labels)
        return torch.unflatten(values, 0, kept.scores.shape)


class PerRoiNetwork(nn.Module):
    """Layers whose inputs and output have one row for each region, with no row affecting another.

    The number of rows varies from call to call, so `optimize` runs them in chunks of a few sizes.
    """


def select_instances(scores: Tensor, row_limits: Tensor) -> Tensor:
    """The flat indices of the rows of scores [N, K] that are within limits [N or 1, 2]."""
    min_scores, max_rows = row_limits[:, :1], row_limits[:, 1:]
    ranks = torch.arange(scores.shape[1], device=scores.device)
    is_within = ((scores >= min_scores) & (ranks < max_rows)).flatten()
    if not torch.compiler.is_exporting():
        return is_within.nonzero()[:, 0]
    # A graph cannot skip the head, and its reshapes need at least one row.
    is_first = torch.arange(is_within.shape[0], device=scores.device) == 0
    rows = (is_within | is_first).nonzero()[:, 0]
    torch._check(rows.shape[0] > 0)
    return rows
