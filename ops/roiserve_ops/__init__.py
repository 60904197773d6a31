"""ROI operators for two-stage detectors, on the CPU and CUDA, registered with `torch.library`."""

from roiserve_ops._deform_conv import deform_conv2d
from roiserve_ops._grids import select_from_grids
from roiserve_ops._modules import (
    DeformPSRoIPool,
    PSRoIAlign,
    PSRoIPool,
    PyramidRoIAlign,
    RoIAlign,
    RoIAlignGrid,
    RoIPool,
)
from roiserve_ops._parts import hog, place_parts, shrink
from roiserve_ops._pooling import (
    deform_ps_roi_pool,
    deform_pyramid_roi_align,
    ps_roi_align,
    ps_roi_pool,
    pyramid_roi_align,
    roi_align,
    roi_align_grid,
    roi_pool,
    roi_pool_backward,
)
from roiserve_ops._selection import (
    Selected,
    batched_nms,
    nms,
    propose,
    select_boxes,
    soft_select_boxes,
)

__all__ = [
    "DeformPSRoIPool",
    "PSRoIAlign",
    "PSRoIPool",
    "PyramidRoIAlign",
    "RoIAlign",
    "RoIAlignGrid",
    "RoIPool",
    "Selected",
    "batched_nms",
    "deform_conv2d",
    "deform_ps_roi_pool",
    "deform_pyramid_roi_align",
    "hog",
    "nms",
    "place_parts",
    "propose",
    "ps_roi_align",
    "ps_roi_pool",
    "pyramid_roi_align",
    "roi_align",
    "roi_align_grid",
    "roi_pool",
    "roi_pool_backward",
    "select_boxes",
    "select_from_grids",
    "shrink",
    "soft_select_boxes",
]
