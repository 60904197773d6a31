"""Every pooling function as `pool(maps, boxes, scale)`, for the tests that hold for all of them.

Maps need a multiple of 8 channels. There are 2 by 2 bins.
"""

import pytest
import torch

import roiserve_ops as ops


def _pyramid(maps, boxes, scale):
    levels = [maps, maps[..., ::2, ::2] * 2]
    return ops.pyramid_roi_align(levels, boxes, 2, [scale, scale / 2], 0, True, 3 / scale, 0)


def _deformable(maps, boxes, scale):
    count = (
        boxes.shape[0]
        if torch.is_tensor(boxes)
        else sum(image_boxes.shape[0] for image_boxes in boxes)
    )
    offset = torch.arange(-8.0, 8.0, device=maps.device).view(1, 4, 2, 2) / 7
    return ops.deform_ps_roi_pool(maps, boxes, offset.expand(count, -1, -1, -1), 2, scale)


POOLERS = {
    "roi_pool": lambda maps, boxes, scale: ops.roi_pool(maps, boxes, 2, scale),
    "roi_align": lambda maps, boxes, scale: ops.roi_align(maps, boxes, 2, scale),
    "aligned": lambda maps, boxes, scale: ops.roi_align(maps, boxes, 2, scale, 2, True),
    "pyramid": _pyramid,
    "grid": lambda maps, boxes, scale: ops.roi_align_grid(maps, boxes, 2, scale),
    "grid_avg": lambda maps, boxes, scale: ops.roi_align_grid(maps, boxes, 2, scale, "avg"),
    "grid_max": lambda maps, boxes, scale: ops.roi_align_grid(maps, boxes, 2, scale, "max"),
    "ps_roi_pool": lambda maps, boxes, scale: ops.ps_roi_pool(maps, boxes, 2, scale),
    "ps_roi_align": lambda maps, boxes, scale: ops.ps_roi_align(maps, boxes, 2, scale),
    "unmoved": lambda maps, boxes, scale: ops.deform_ps_roi_pool(maps, boxes, None, 2, scale),
    "deformable": _deformable,
}
every_pooler = pytest.mark.parametrize("pool", POOLERS.values(), ids=POOLERS)
