"""Overlap of boxes (x1, y1, x2, y2 on the last axis). The other axes broadcast."""

from torch import Tensor

_TINY = 1e-9


def _shared_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    width = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0)
    height = (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    shared = width * height
    return shared, (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared + _TINY


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared, union = _shared_and_union(a, b)
    return shared / union


def share_inside(a: Tensor, b: Tensor) -> Tensor:
    """How much of `a` lies in `b`."""
    return _shared_and_union(a, b)[0] / ((a[..., 2:] - a[..., :2]).prod(-1) + _TINY)


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU, less the empty share of the box around both (Rezatofighi et al., 2019)."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    shared, union = _shared_and_union(a, b)
    around = (ax2.maximum(bx2) - ax1.minimum(bx1)) * (ay2.maximum(by2) - ay1.minimum(by1)) + _TINY
    return shared / union - 1 + union / around
