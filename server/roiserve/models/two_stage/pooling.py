"""ROI align on a feature pyramid, by one head's settings."""

from collections.abc import Sequence

from torch import Tensor

import roiserve_ops
from roiserve.models.two_stage.conventions import CONVENTIONS
from roiserve.spec.imported import ImportedSpec, Pooling


class Pooler:
    """Pools each region from the level that suits its size."""

    def __init__(self, spec: ImportedSpec, settings: Pooling) -> None:
        self.span = settings.span
        usual = CONVENTIONS[spec.origin].aligned
        self.arguments = (
            settings.bins,
            [1 / stride for stride in spec.backbone.strides[settings.span]],
            settings.sampling_ratio,
            usual if settings.aligned is None else settings.aligned,
            settings.canonical_scale,
            settings.canonical_level,
        )
        """Those of `pyramid_roi_align`, after its tensors."""

    def __call__(self, levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Turns ROIs [M, 5], in pixels of the canvas, into features [M, channels, bins, bins]."""
        return roiserve_ops.pyramid_roi_align(levels[self.span], rois, *self.arguments)
