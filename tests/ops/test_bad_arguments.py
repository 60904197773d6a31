"""In PyTorch, an error names the argument at fault."""

import pytest
import torch

from roiserve_ops import (
    batched_nms,
    deform_ps_roi_pool,
    nms,
    propose,
    ps_roi_align,
    ps_roi_pool,
    pyramid_roi_align,
    roi_align,
    roi_align_grid,
    roi_pool,
    roi_pool_backward,
    select_boxes,
)

LIMITS = {"iou_threshold": 0.5, "pre_nms_top_n": 30, "post_nms_top_n": 10}
MAPS, ROIS = torch.zeros(1, 8, 4, 4), torch.zeros(3, 5)
GRAD, ARGMAX = torch.zeros(3, 8, 2, 2), torch.zeros(3, 8, 2, 2, dtype=torch.int32)
BOXES, SCORES = torch.zeros(3, 4), torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ps_roi_pool(MAPS[0], ROIS, 2), r"input must have shape \[N, C, H, W\]"),
        (lambda: ps_roi_pool(MAPS, BOXES, 2), r"boxes must have shape \[K, 5\], not \[3, 4\]"),
        (lambda: ps_roi_pool(MAPS, [ROIS], 2), r"boxes\[0\] must have shape"),
        (lambda: ps_roi_pool(MAPS, ROIS, 3), "input has 8 channels"),
        (lambda: ps_roi_pool(MAPS[..., :0], ROIS, 2), "input must have channels, rows and columns"),
        (lambda: ps_roi_pool(MAPS, ROIS, 2, group_size=0), "group_size"),
        (lambda: ps_roi_pool(MAPS, ROIS.to("meta"), 2), "boxes is on meta"),
        (lambda: ps_roi_align(MAPS.long(), ROIS, 2), "input must have a floating-point dtype"),
        (lambda: ps_roi_align(MAPS, ROIS, (2, 0)), "output_size"),
        (lambda: ps_roi_align(MAPS, ROIS, (2, 2, 2)), "output_size"),
        (lambda: ps_roi_align(MAPS, ROIS, 2, float("nan")), "spatial_scale"),
        (lambda: ps_roi_align(MAPS, ROIS, 2, 1.0, 5000), "sampling_ratio"),
        (lambda: roi_align(MAPS, ROIS, 2.5), "output_size must be one whole number"),
        (lambda: roi_align(MAPS, ROIS, 2**40), "output_size must be from 1 to"),
        (lambda: roi_align(MAPS, ROIS.numpy(), 2), "boxes must be a tensor"),
        (lambda: roi_align(MAPS, ROIS.long(), 2), "boxes must have a floating-point dtype"),
        (lambda: roi_pool(MAPS, ROIS, 2, -1.0), "spatial_scale"),
        (lambda: roi_pool_backward(GRAD, ROIS, GRAD.long(), MAPS.shape), "argmax must be int32"),
        (lambda: roi_pool_backward(GRAD, ROIS, ARGMAX[:2], MAPS.shape), "argmax must have shape"),
        (lambda: roi_pool_backward(GRAD, ROIS, ARGMAX, (1, 9, 4, 4)), "grad must have shape"),
        (lambda: roi_pool_backward(GRAD, ROIS, ARGMAX, (8, 4, 4)), "input_shape"),
        (lambda: roi_pool_backward(GRAD, ROIS, ARGMAX, MAPS.shape, add_to=GRAD), "add_to"),
        (lambda: roi_align_grid(MAPS, ROIS, 1), "output_size is too small"),
        (lambda: roi_align_grid(MAPS, ROIS, 2, pool="sum"), "pool must be"),
        (lambda: pyramid_roi_align(MAPS, ROIS, 2, [1]), "inputs must be a sequence"),
        (lambda: pyramid_roi_align([], ROIS, 2, []), "spatial_scales"),
        (lambda: pyramid_roi_align([MAPS], ROIS, 2, [1, 0.5]), "inputs has 1 levels"),
        (lambda: pyramid_roi_align([MAPS] * 2, ROIS, 2, [0.5, 1]), "spatial_scales must .* fall"),
        (lambda: pyramid_roi_align([MAPS, GRAD], ROIS, 2, [1, 0.5]), r"inputs\[1\] must have"),
        (lambda: pyramid_roi_align([MAPS, MAPS.half()], ROIS, 2, [1, 0.5]), r"inputs\[1\] is"),
        (lambda: deform_ps_roi_pool(MAPS, ROIS, MAPS, 2), r"offset must have shape \[3,"),
        (lambda: deform_ps_roi_pool(MAPS, ROIS, GRAD, 2), "offset has 8 channels"),
        (lambda: deform_ps_roi_pool(MAPS, ROIS, GRAD[:, :2, :0], 2), "offset's part size"),
        (lambda: deform_ps_roi_pool(MAPS, ROIS, None, 2, samples_per_part=0), "samples_per_part"),
        (lambda: deform_ps_roi_pool(MAPS, ROIS, None, 2, trans_std=float("inf")), "trans_std"),
        (lambda: nms(ROIS, SCORES, 0.5), "boxes must have shape"),
        (lambda: nms(BOXES, SCORES[:2], 0.5), r"scores must have shape \[3\]"),
        (lambda: nms(BOXES, SCORES, float("nan")), "iou_threshold"),
        (lambda: batched_nms(BOXES, SCORES, SCORES[:1], 0.5), "idxs must have shape"),
        (lambda: select_boxes(BOXES[None], SCORES[None], SCORES[None], **LIMITS), "labels"),
        (lambda: propose(SCORES[None], BOXES[None], BOXES[:2], BOXES, **LIMITS), "anchors"),
        (lambda: propose(SCORES[None], BOXES[None], BOXES, BOXES, **LIMITS), "image_sizes"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
