"""C4's box head, with res5's first 1x1 convolutions moved before the pooling.

Both steps are linear, so their order is free, and the map has far fewer cells than its regions do.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

import roiserve_ops
from roiserve.models.layers.boxes import boxes_to_rois
from roiserve.models.layers.conv import Conv
from roiserve.models.two_stage.box_heads.res5 import REGIONS_PER_CHUNK, Res5BoxHead
from roiserve.models.two_stage.detector import RoiPredictions
from roiserve.models.two_stage.pooling import Pooler
from roiserve.optimize.onednn import as_pointwise_conv


class ProjectedRes5Head(nn.Module):
    """A `Res5BoxHead` that pools the outputs of its first block's `conv1` and shortcut."""

    @staticmethod
    def suits(head: Res5BoxHead) -> bool:
        first = head.res5[0].get_submodule("conv1")
        if not (isinstance(head.pool, Pooler) and isinstance(first, Conv)):
            return False
        # Pooling that is not aligned would enlarge a tiny region's quarter.
        bins, _, _, is_aligned, *_ = head.pool.arguments
        return first.kernel_size == (1, 1) and bins % 2 == 0 and is_aligned

    def __init__(self, head: Res5BoxHead) -> None:
        super().__init__()
        self.head, pool = head, cast(Pooler, head.pool)
        first_block: Any = head.res5[0]
        self.conv1 = _ConvThenPool(first_block.conv1, pool)
        self.downsample = _ConvThenPool(first_block.downsample, pool)

    def forward(
        self, levels: Sequence[Tensor], proposals: roiserve_ops.Selected, sizes: Tensor
    ) -> RoiPredictions:
        (maps,) = levels
        narrow, wide = self.conv1.convolve(maps), self.downsample.convolve(maps)
        chunks = torch.split(proposals.boxes, REGIONS_PER_CHUNK, dim=1)
        features = torch.cat([self._roi_features(narrow, wide, chunk) for chunk in chunks], dim=1)
        return self.head.classify_and_refine(features, proposals, sizes)

    def _roi_features(self, narrow: Tensor, wide: Tensor, boxes: Tensor) -> Tensor:
        rois = boxes_to_rois(boxes)
        first_block: Any = self.head.res5[0]
        hidden = first_block.conv2(self.conv1(narrow, rois).relu_())
        hidden = first_block.conv3(hidden, self.downsample(wide, rois))
        features = self.head.res5[1:](hidden).mean((2, 3))
        return torch.unflatten(features, 0, (len(boxes), -1))


class _ConvThenPool(nn.Module):
    """A 1x1 convolution's weights, for a whole map, and its stride and bias, for each region."""

    def __init__(self, conv: Conv, pool: Pooler) -> None:
        super().__init__()
        self._pool, self._stride = pool, conv.stride[0]
        # Samples outside the map are zero, so a bias would not come through the pooling whole.
        self._bias = cast(Tensor, conv.bias).data[:, None, None]
        self.convolve = as_pointwise_conv(
            conv.weight.flatten(1), torch.zeros_like(self._bias[:, 0, 0])
        )

    def forward(self, convolved: Tensor, rois: Tensor) -> Tensor:
        pooled = (
            self._pool([convolved], rois) if self._stride == 1 else self._even_bins(convolved, rois)
        )
        result = torch.empty_like(pooled, memory_format=torch.channels_last)
        return torch.add(pooled, self._bias, out=result)

    def _even_bins(self, maps: Tensor, rois: Tensor) -> Tensor:
        """Pools only the bins that a stride of 2 reads.

        Those are the bins of the region's top left quarter, each moved by its own distance from
        the corner.
        """
        bins, scales, sampling_ratio, *_ = self._pool.arguments
        corners = rois[:, 1:3]
        quarters = torch.cat([rois[:, :1], corners, (corners + rois[:, 3:]) / 2], dim=1)
        steps = torch.arange(bins // 2) / (bins // 2)
        shifts = torch.stack(torch.meshgrid(steps, steps, indexing="xy")).expand(
            len(rois), -1, -1, -1
        )
        return roiserve_ops.deform_pyramid_roi_align(
            [maps], quarters, shifts, bins // 2, scales, sampling_ratio
        )
