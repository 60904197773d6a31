"""Non-maximum suppression, alone and fused into a detector's steps. None of it has a gradient.

Boxes are (x1, y1, x2, y2), and a width is x2 - x1. They are visited by falling score, the lower
index first on a tie, and one is dropped if its IoU with a kept box is above the threshold.
"""

import math
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import (
    arithmetic_dtype,
    require_floats,
    require_non_negative,
    require_numbers,
    require_one_device,
    require_positive,
    require_shape,
)
from roiserve_ops._registration import define, is_exporting, onnx_node


class Selected(NamedTuple):
    """Each image's kept boxes, best first. Rows past its count hold index -1 and zeros."""

    indices: Tensor
    """int64 [N, K]: positions among the image's candidates."""
    boxes: Tensor
    """[N, K, 4]"""
    scores: Tensor
    """float32 [N, K]"""
    counts: Tensor
    """int64 [N]"""


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """As `torchvision.ops.nms`: which of `boxes` [M, 4] are kept, as int64 indices, best first."""
    if is_exporting():
        return _exported_nms(boxes, scores, None, iou_threshold)
    kept: Tensor = _nms(boxes.detach(), scores.detach(), iou_threshold)
    return kept


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """As `torchvision.ops.batched_nms`: `nms`, where only boxes of equal `idxs` [M] compete."""
    if is_exporting():
        return _exported_nms(boxes, scores, idxs, iou_threshold)
    kept: Tensor = _batched_nms(boxes.detach(), scores.detach(), idxs, iou_threshold)
    return kept


def select_boxes(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None = None,
    *,
    iou_threshold: float,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    min_score: float = -math.inf,
    by_cover: bool = False,
) -> Selected:
    """NMS for a batch, with results of a fixed size, so that a GPU need not wait for the host.

    Args:
        boxes: [N, M, 4].
        scores: [N, M], compared as float32.
        labels: Integers [N, M]. If given, only boxes of one label compete.
        iou_threshold: A box is dropped if it overlaps a kept one by more.
        pre_nms_top_n: How many of an image's best candidates take part.
        post_nms_top_n: K, the most that an image keeps.
        min_score: Candidates that score less are left out.
        by_cover: An overlap is the shared area over the worse box's own, as in deformable part
            models, and not over the union. This form does not export to ONNX.
    """
    limits = (iou_threshold, pre_nms_top_n, post_nms_top_n, min_score)
    select = _select_by_cover if by_cover else _select_boxes
    return Selected(*select(boxes.detach(), scores.detach(), labels, *limits))


def soft_select_boxes(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None = None,
    *,
    iou_threshold: float,
    sigma: float,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    min_score: float = -math.inf,
    min_decayed_score: float = 1e-3,
) -> Selected:
    """`select_boxes` by Soft-NMS (Bodla et al., 2017), as `mmcv.ops.soft_nms` has it, in float32.

    Each step keeps the best box that is left, and lowers the scores of those that it overlaps.
    The result holds the lowered scores.

    Args:
        iou_threshold: From this overlap on, the linear rule multiplies a score by 1 - IoU.
        sigma: 0 for the linear rule. Otherwise any overlap multiplies a score by
            exp(-IoU ** 2 / sigma), and the threshold is not used.
        min_score: Candidates whose given score is less are left out.
        min_decayed_score: After each step, boxes that score less are dropped.
    """
    if is_exporting():  # mmcv takes the nearest float32, where an export would round down
        iou_threshold = float(np.float32(iou_threshold))
    limits = (iou_threshold, pre_nms_top_n, post_nms_top_n, min_score, sigma, min_decayed_score)
    return Selected(*_soft_select_boxes(boxes.detach(), scores.detach(), labels, *limits))


def propose(
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_sizes: Tensor,
    *,
    iou_threshold: float,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    min_size: float = 0.0,
) -> Selected:
    """A region proposal network's last step for a batch, in float32: top-k, decode, clip, NMS.

    Args:
        scores: Objectness [N, M], as logits or probabilities.
        deltas: [N, M, 4] as dx, dy, dw, dh (Ren et al., 2015, equation 2). Growth is capped at
            1000 / 16.
        anchors: [M, 4], in image pixels.
        image_sizes: [N, 2] as height and width. Boxes are clipped to these.
        iou_threshold: A box is dropped if it overlaps a kept one by more.
        pre_nms_top_n: How many of an image's best anchors are decoded.
        post_nms_top_n: K, the most that an image keeps.
        min_size: Clipped boxes with a shorter side are left out.
    """
    tensors = (tensor.detach() for tensor in (scores, deltas, anchors, image_sizes.float()))
    return Selected(*_propose(*tensors, iou_threshold, pre_nms_top_n, post_nms_top_n, min_size))


def _check_candidates(boxes: Tensor, scores: Tensor, **labels: Tensor | None) -> None:
    require_shape("scores", scores, *boxes.shape[:-1])
    require_floats(boxes=boxes, scores=scores)
    require_one_device(boxes=boxes, scores=scores, **labels)
    for name, tensor in labels.items():
        if tensor is not None:
            require_shape(name, tensor, *scores.shape)


def empty_selected(
    scores: Tensor,
    dtype: torch.dtype,
    iou_threshold: float,
    considered: int,
    kept: int,
    levels: int = 1,
) -> Selected:
    require_positive(pre_nms_top_n=considered, post_nms_top_n=kept)
    require_numbers(iou_threshold=iou_threshold)
    rows = scores.shape[0] * levels
    return Selected(
        scores.new_empty(rows, kept, dtype=torch.int64),
        scores.new_empty(rows, kept, 4, dtype=dtype),
        scores.new_empty(rows, kept, dtype=torch.float32),
        scores.new_empty(rows, dtype=torch.int64),
    )


def _select_boxes_fake(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_score: float,
) -> Selected:
    require_shape("boxes", boxes, "N", "M", 4)
    require_numbers(min_score=min_score)
    _check_candidates(boxes, scores, labels=labels)
    if labels is not None and labels.is_floating_point():
        raise TypeError(f"labels must have an integer dtype, not {labels.dtype}")
    return empty_selected(scores, arithmetic_dtype(boxes), iou_threshold, considered, kept)


def _select_boxes_kernel(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_score: float,
    by_cover: bool = False,
) -> Selected:
    result = _select_boxes_fake(boxes, scores, labels, iou_threshold, considered, kept, min_score)
    _native.run(
        "select_boxes",
        boxes.to(result.boxes.dtype).contiguous(),
        scores.float().contiguous(),
        None if labels is None else labels.long().contiguous(),
        _native.kernels.Limits(min_score, considered, iou_threshold, by_cover),
        result,
    )
    return result


def _soft_select_fake(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_score: float,
    sigma: float,
    min_decayed_score: float,
) -> Selected:
    require_non_negative(sigma=sigma, min_decayed_score=min_decayed_score)
    result = _select_boxes_fake(boxes, scores, labels, iou_threshold, considered, kept, min_score)
    return result._replace(boxes=result.boxes.float())


def _soft_select_kernel(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_score: float,
    *decay: float,
) -> Selected:
    tensors = (boxes, scores, labels)
    result = _soft_select_fake(*tensors, iou_threshold, considered, kept, min_score, *decay)
    _native.run(
        "soft_select_boxes",
        boxes.float().contiguous(),
        scores.float().contiguous(),
        None if labels is None else labels.long().contiguous(),
        _native.kernels.Limits(min_score, considered, iou_threshold, False),
        *decay,
        result,
    )
    return result


def check_proposals(
    scores: Tensor, deltas: Tensor, anchors: Tensor, image_sizes: Tensor, min_size: float
) -> None:
    require_shape("scores", scores, "N", "M")
    require_numbers(min_size=min_size)
    require_shape("deltas", deltas, *scores.shape, 4)
    require_shape("anchors", anchors, scores.shape[1], 4)
    require_shape("image_sizes", image_sizes, scores.shape[0], 2)
    require_floats(scores=scores, deltas=deltas, anchors=anchors)
    require_one_device(scores=scores, deltas=deltas, anchors=anchors, image_sizes=image_sizes)


def _propose_fake(
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_sizes: Tensor,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_size: float,
) -> Selected:
    check_proposals(scores, deltas, anchors, image_sizes, min_size)
    return empty_selected(scores, torch.float32, iou_threshold, considered, kept)


def _propose_kernel(
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_sizes: Tensor,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_size: float,
) -> Selected:
    tensors = (scores, deltas, anchors, image_sizes)
    result = _propose_fake(*tensors, iou_threshold, considered, kept, min_size)
    limits = _native.kernels.Limits(-math.inf, considered, iou_threshold, False)
    exact = (tensor.float().contiguous() for tensor in tensors)
    _native.run("propose", *exact, min_size, limits, result)
    return result


def _batched_nms_fake(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float
) -> Tensor:
    require_shape("boxes", boxes, "M", 4)
    _check_candidates(boxes, scores, idxs=idxs)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _exported_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float
) -> Tensor:
    """The node pads its result with -1, so that it need not wait for a GPU."""
    require_shape("boxes", boxes, "M", 4)
    _check_candidates(boxes, scores, idxs=idxs)
    if idxs is not None and idxs.is_floating_point():
        warnings.warn("idxs are floats, but in ONNX they are cut to whole numbers", stacklevel=3)
    inputs = {"boxes": boxes, "scores": scores} | ({} if idxs is None else {"idxs": idxs.long()})
    like = torch.empty_like(scores, dtype=torch.int64)
    (padded,) = onnx_node("nms", inputs, {"iou_threshold": iou_threshold}, [like])
    return padded[padded >= 0]


def _batched_nms_kernel(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float
) -> Tensor:
    require_shape("boxes", boxes, "M", 4)
    _check_candidates(boxes, scores, idxs=idxs)
    # The kernel compares float32 scores and integer labels. Places in order lose nothing.
    if scores.dtype == torch.float64:
        numbers = scores.nan_to_num(-math.inf, math.inf, -math.inf)
        scores = numbers.unique(return_inverse=True)[1].float()
    if idxs is not None and idxs.is_floating_point():
        idxs = idxs.unique(return_inverse=True)[1]
    labels = None if idxs is None else idxs[None]
    every = max(len(boxes), 1)
    kept = _select_boxes_kernel(
        boxes[None], scores[None], labels, iou_threshold, every, every, -math.inf
    )
    return kept.indices[0, : int(kept.counts)].clone()


LIMITS = "float iou_threshold, int pre_nms_top_n, int post_nms_top_n"
SELECTED = "(Tensor, Tensor, Tensor, Tensor)"

_GIVEN = f"(Tensor boxes, Tensor scores, Tensor? labels, {LIMITS}, float min_score) -> {SELECTED}"
_select_boxes = define(f"select_boxes{_GIVEN}", _select_boxes_kernel, _select_boxes_fake)
_select_by_cover = define(
    f"select_by_cover{_GIVEN}",
    partial(_select_boxes_kernel, by_cover=True),
    _select_boxes_fake,
    exports=False,
)
_soft_select_boxes = define(
    f"soft_select_boxes(Tensor boxes, Tensor scores, Tensor? labels, {LIMITS}, float min_score,"
    f" float sigma, float min_decayed_score) -> {SELECTED}",
    _soft_select_kernel,
    _soft_select_fake,
)
_propose = define(
    f"propose(Tensor scores, Tensor deltas, Tensor anchors, Tensor image_sizes, {LIMITS},"
    f" float min_size) -> {SELECTED}",
    _propose_kernel,
    _propose_fake,
)
_batched_nms = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor",
    _batched_nms_kernel,
    _batched_nms_fake,
)
_nms = define(
    "nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor",
    lambda boxes, scores, threshold: _batched_nms_kernel(boxes, scores, None, threshold),
    lambda boxes, scores, threshold: _batched_nms_fake(boxes, scores, None, threshold),
)
