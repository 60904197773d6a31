"""Box arithmetic on tensors whose last axis is x1, y1, x2, y2."""

import math

import torch
from torch import Tensor

BBOX_XFORM_CLIP = math.log(1000 / 16)


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Applies dx, dy, dw, dh (Ren et al., 2015, equation 2), as `roiserve_ops.propose` does."""
    sides = boxes[..., 2:] - boxes[..., :2]
    centres = boxes[..., :2] + sides * (0.5 + deltas[..., :2])
    reach = 0.5 * sides * deltas[..., 2:].clamp(max=BBOX_XFORM_CLIP).exp()
    return torch.cat([centres - reach, centres + reach], dim=-1)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clips boxes [N, ..., 4] to their images' heights and widths [N, 2]."""
    limits = sizes.flip(1).repeat(1, 2)
    return boxes.clamp(min=0).minimum(limits.view(-1, *[1] * (boxes.ndim - 2), 4))


def is_large_enough(boxes: Tensor, min_side: float) -> Tensor:
    """Whether both sides of each box are at least `min_side`."""
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= min_side


def boxes_to_rois(boxes: Tensor) -> Tensor:
    """Turns boxes [N, R, 4] into the ROIs [N * R, 5] that pooling takes: image index, then box."""
    images, count, _ = boxes.shape
    image = torch.arange(images, device=boxes.device, dtype=boxes.dtype)
    return torch.cat([image.view(-1, 1, 1).expand(-1, count, 1), boxes], -1).flatten(0, 1)


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Takes each image's own rows [N, K] of values [N, M, C], and gives [N, K, C]."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))


def clamp_log_scale(deltas: Tensor, min_log_scale: float) -> Tensor:
    """Raises the dw and dh of deltas [..., 4] to at least `min_log_scale`."""
    if min_log_scale == -math.inf:
        return deltas
    return torch.cat([deltas[..., :2], deltas[..., 2:].clamp(min=min_log_scale)], -1)
