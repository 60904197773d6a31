"""ROI align on a feature pyramid, by one head's settings."""

from collections.abc import Sequence

from torch import Tensor

import roiserve_ops
from roiserve.models.backbones.base import ShapeSpec
from roiserve.spec.imported import PoolerSpec, RcnnSpec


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
