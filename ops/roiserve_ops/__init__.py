"""ROI operators for two-stage detectors, on the CPU and CUDA, registered with `torch.library`."""

from roiserve_ops._pooling import ps_roi_align, ps_roi_pool
from roiserve_ops._selection import Selected, batched_nms, nms, propose, select_boxes

__all__ = [
    "Selected",
    "batched_nms",
    "nms",
    "propose",
    "ps_roi_align",
    "ps_roi_pool",
    "select_boxes",
]
