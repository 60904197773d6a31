"""The pooling functions as layers. Those that torchvision has take its arguments."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, fx, nn

from roiserve_ops._checks import Size
from roiserve_ops._pooling import (
    Boxes,
    deform_ps_roi_pool,
    ps_roi_align,
    ps_roi_pool,
    pyramid_roi_align,
    roi_align,
    roi_align_grid,
    roi_pool,
)

# `torch.fx` records a layer's call of these as one node, and does not trace into it.
fx.wrap("deform_ps_roi_pool")
fx.wrap("ps_roi_align")
fx.wrap("ps_roi_pool")
fx.wrap("pyramid_roi_align")
fx.wrap("roi_align")
fx.wrap("roi_align_grid")
fx.wrap("roi_pool")


class _Layer(nn.Module):
    def extra_repr(self) -> str:
        settings = (item for item in vars(self).items() if item[0][0] != "_")
        return ", ".join(f"{name}={value!r}" for name, value in settings if name != "training")


class _OneLevel(_Layer):
    def __init__(self, output_size: Size, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale


class RoIPool(_OneLevel):
    """See `roi_pool`."""

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)


class RoIAlign(_OneLevel):
    """See `roi_align`."""

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )


class PyramidRoIAlign(_Layer):
    """See `pyramid_roi_align`."""

    def __init__(
        self,
        output_size: Size,
        spatial_scales: Sequence[float],
        sampling_ratio: int = -1,
        aligned: bool = False,
        canonical_scale: float = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scales = spatial_scales
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level

    def forward(self, inputs: Sequence[Tensor], rois: Boxes) -> Tensor:
        return pyramid_roi_align(
            inputs,
            rois,
            self.output_size,
            self.spatial_scales,
            self.sampling_ratio,
            self.aligned,
            self.canonical_scale,
            self.canonical_level,
        )


class RoIAlignGrid(_OneLevel):
    """See `roi_align_grid`."""

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        pool: Literal["avg", "max"] | None = None,
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.pool = pool

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align_grid(input, rois, self.output_size, self.spatial_scale, self.pool)


class PSRoIPool(_OneLevel):
    """See `ps_roi_pool`, which is not torchvision's."""

    def __init__(
        self, output_size: Size, spatial_scale: float = 1.0, group_size: Size | None = None
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.group_size = group_size

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale, self.group_size)


class PSRoIAlign(_OneLevel):
    """See `ps_roi_align`."""

    def __init__(
        self, output_size: Size, spatial_scale: float = 1.0, sampling_ratio: int = -1
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


class DeformPSRoIPool(_OneLevel):
    """See `deform_ps_roi_pool`."""

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        group_size: Size | None = None,
        samples_per_part: int = 4,
        trans_std: float = 0.1,
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.group_size = group_size
        self.samples_per_part = samples_per_part
        self.trans_std = trans_std

    def forward(self, input: Tensor, rois: Boxes, offset: Tensor | None = None) -> Tensor:
        return deform_ps_roi_pool(
            input,
            rois,
            offset,
            self.output_size,
            self.spatial_scale,
            self.group_size,
            self.samples_per_part,
            self.trans_std,
        )
