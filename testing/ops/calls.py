"""One valid call of each registered operator: its tensors, and then its settings by name."""

import torch

from testing.ops.references import random_boxes

_GRID = {"output_size": [2, 3], "spatial_scale": 0.05}
_LIMITS = {"iou_threshold": 0.5, "pre_nms_top_n": 30, "post_nms_top_n": 10}
_SAMPLING = {"sampling_ratio": 2, "aligned": True}
_DEFORMING = {"group_size": [2, 1], "samples_per_part": 2, "trans_std": 0.1}
_PYRAMID = {"output_size": [2, 3], "spatial_scales": [0.05, 0.03], **_SAMPLING}
_CANONICAL = {"canonical_scale": 4.0, "canonical_level": 2}
SETTINGS = {
    "roi_pool": _GRID,
    "roi_pool_with_argmax": _GRID,
    "roi_align": _GRID | _SAMPLING,
    "pyramid_roi_align": _PYRAMID | _CANONICAL,
    "deform_pyramid_roi_align": _PYRAMID | _CANONICAL,
    "roi_align_grid": _GRID | {"average": True},
    "ps_roi_pool": _GRID | {"group_size": [2, 2]},
    "ps_roi_align": _GRID | {"sampling_ratio": 2},
    "deform_ps_roi_pool": _GRID | _DEFORMING,
    "deform_conv2d": {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]},
    "nms": {"iou_threshold": 0.5},
    "batched_nms": {"iou_threshold": 0.5},
    "select_boxes": _LIMITS | {"min_score": 0.1},
    "soft_select_boxes": _LIMITS | {"min_score": 0.1, "sigma": 0.0, "min_decayed_score": 0.2},
    "propose": _LIMITS | {"min_size": 1.0},
    "select_from_grids": {"canvas": [70, 80], "centre_scales": [1.0, 1.5]}
    | _LIMITS
    | {"min_score": 0.1},
}
WITHOUT_NODES = {
    "select_by_cover": SETTINGS["select_boxes"],
    "shrink": {"size": [20, 17], "by_area": True},
    "hog": {"cell_size": 4},
    "place_parts": {"levels": [1, 2, 5, 6, 3, 4], "stride": 2, "reach": 2},
}
EVERY = SETTINGS | WITHOUT_NODES


def _quarters(*shape):
    """Their products and sums are exact, with or without fused multiply-adds."""
    return torch.randint(-8, 9, shape) / 4


def tensors_of(name, device="cpu"):
    with torch.device(device):
        maps = torch.randn(2, 12, 7, 8).contiguous(memory_format=torch.channels_last)
        rois = torch.cat([torch.randint(2, (9, 1)), random_boxes(9)], dim=1)
        boxes, scores, labels = random_boxes(2, 50), torch.rand(2, 50), torch.randint(3, (2, 50))
        return {
            "pyramid_roi_align": [[maps, torch.randn(2, 12, 4, 5)], rois],
            "deform_ps_roi_pool": [maps, rois, torch.randn(9, 4, 2, 2)],
            "deform_pyramid_roi_align": [
                [maps, torch.randn(2, 12, 4, 5)],
                rois,
                torch.randn(9, 2, 2, 3) / 9,
            ],
            "deform_conv2d": [
                _quarters(*shape)
                for shape in (maps.shape, (2, 24, 4, 6), (6, 4, 3, 2), (6,), (2, 12, 4, 6))
            ],
            "nms": [boxes[0], scores[0]],
            "batched_nms": [boxes[0], scores[0], labels[0]],
            "select_boxes": [boxes, scores, labels],
            "soft_select_boxes": [boxes, scores, labels],
            "propose": [scores, boxes / 200, boxes[0], torch.full((2, 2), 99.0)],
            "select_from_grids": [
                boxes[0, :4, 2:],
                torch.ones(2, 1).long(),
                [maps, torch.randn(2, 12, 4, 5)],
            ],
            "select_by_cover": [boxes, scores, labels],
            "shrink": [torch.rand(3, 30, 20)],
            "hog": [torch.rand(3, 30, 20)],
            "place_parts": [maps[0], torch.randint(-3, 3, (3, 4, 2)), torch.rand(12, 4)],
        }.get(name, [maps, rois])


def operator(name):
    return getattr(torch.ops.roiserve, name).default
