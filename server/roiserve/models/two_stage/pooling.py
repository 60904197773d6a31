"""ROI align on a feature pyramid, by one head's settings."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.linear import HiddenLinear
from roiserve.spec.rcnn import DeformablePoolingSpec, PoolerSpec, RcnnSpec


class Pooler:
    """Pools each region from the level that suits its size."""

    def __init__(self, spec: RcnnSpec, settings: PoolerSpec, maps: Sequence[ShapeSpec]) -> None:
        self.levels = settings.pooled_levels
        self.channels = maps[settings.first_level].channels
        self.arguments = (
            settings.bins,
            [1 / level.stride for level in maps[self.levels]],
            settings.sampling_ratio,
            spec.conventions.aligned if settings.aligned is None else settings.aligned,
            settings.canonical_scale,
            settings.canonical_level,
        )
        """Those of `pyramid_roi_align`, after its tensors."""

    def __call__(self, levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Turns ROIs [M, 5], in pixels of the canvas, into features [M, channels, bins, bins]."""
        return roiserve_ops.pyramid_roi_align(levels[self.levels], rois, *self.arguments)


class DeformablePooler(nn.Module):
    """Deformable ROI pooling (Dai et al., 2017, section 2.2), with layers for each level.

    It pools each region, predicts from that where each bin should move, and pools it again.
    """

    def __init__(self, plain: Pooler, settings: DeformablePoolingSpec) -> None:
        super().__init__()
        self.plain, self.channels = plain, plain.channels
        self.bins, scales, *_, canonical_scale, canonical_level = plain.arguments
        self.min_areas = [
            (canonical_scale / scale / 2**canonical_level) ** 2 for scale in scales[1:]
        ]
        """Those of the regions that belong to each level after the first."""
        cells, width = self.bins**2, settings.width
        inputs = self.channels * cells
        self.offsets = nn.ModuleList(_mlp(inputs, width, width, 2 * cells) for _ in scales)
        self.modulation = nn.ModuleList(
            _mlp(inputs, width, cells) for _ in scales if settings.modulated
        )

    def forward(self, levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        """As `Pooler`."""
        plain = self.plain(levels, rois).flatten(1)
        areas = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
        offsets = self._on_own_level(self.offsets, plain, areas).float()
        pooled = roiserve_ops.deform_pyramid_roi_align(
            levels[self.plain.levels], rois, offsets, *self.plain.arguments
        )
        if self.modulation:
            return pooled * self._on_own_level(self.modulation, plain, areas).sigmoid()
        return pooled

    def _on_own_level(self, layers: nn.ModuleList, pooled: Tensor, areas: Tensor) -> Tensor:
        """Gives [M, any, bins, bins]. Every level's layers see every region, for fixed shapes."""
        chosen: Tensor = layers[0](pooled)
        for layer, min_area in zip(layers[1:], self.min_areas, strict=True):
            chosen = torch.where(areas[:, None] >= min_area, layer(pooled), chosen)
        return torch.unflatten(chosen, 1, (-1, self.bins, self.bins))


def _mlp(*widths: int) -> nn.Sequential:
    """Fully connected layers, from each of the widths to the next, with ReLU between them."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths[:-1]):
        layers.extend([HiddenLinear(inputs, outputs), nn.ReLU(inplace=True)])
    return layers.append(nn.Linear(widths[-2], widths[-1]))
