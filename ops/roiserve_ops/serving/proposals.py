"""Region proposals for all levels of a feature pyramid in one call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import dense, require_between
from roiserve_ops._registration import define, is_exporting
from roiserve_ops._selection import (
    LIMITS,
    SELECTED,
    Selected,
    check_proposals,
    empty_selected,
    propose,
)


def propose_by_level(
    scores: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Sequence[Tensor],
    image_sizes: Tensor,
    *,
    iou_threshold: float,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    min_size: float = 0.0,
) -> Selected:
    """`propose` on each of up to 8 levels alone, with the results stacked on axis 1.

    `scores`, `deltas` and `anchors` have a tensor for each level. The results have shapes
    [N, levels, K], [N, levels, K, 4], [N, levels, K] and [N, levels].
    """
    settings: dict[str, Any] = {
        "iou_threshold": iou_threshold,
        "pre_nms_top_n": pre_nms_top_n,
        "post_nms_top_n": post_nms_top_n,
        "min_size": min_size,
    }
    if is_exporting():  # the ONNX domain has no node for this, so a graph takes a level at a time
        levels = zip(scores, deltas, anchors, strict=True)
        by_level = [propose(*level, image_sizes, **settings) for level in levels]
        return Selected(*(torch.stack(field, dim=1) for field in zip(*by_level, strict=True)))
    lists = ([tensor.detach() for tensor in tensors] for tensors in (scores, deltas, anchors))
    rows = _propose_by_level(*lists, image_sizes.float().detach(), *settings.values())
    return Selected(*(field.unflatten(0, (image_sizes.shape[0], len(scores))) for field in rows))


def _fake(
    scores: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Sequence[Tensor],
    image_sizes: Tensor,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_size: float,
) -> Selected:
    """The results have a row for each level of each image."""
    require_between(1, _native.kernels.MAX_PROPOSAL_LEVELS, levels=len(scores))
    if not len(scores) == len(deltas) == len(anchors):
        raise ValueError("scores, deltas and anchors must each have a tensor for every level")
    for level in zip(scores, deltas, anchors, strict=True):
        check_proposals(*level, image_sizes, min_size)
    return empty_selected(scores[0], torch.float32, iou_threshold, considered, kept, len(scores))


def _kernel(
    scores: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Sequence[Tensor],
    image_sizes: Tensor,
    iou_threshold: float,
    considered: int,
    kept: int,
    min_size: float,
) -> Selected:
    result = _fake(scores, deltas, anchors, image_sizes, iou_threshold, considered, kept, min_size)
    lists = ([dense(one, torch.float32) for one in some] for some in (scores, deltas, anchors))
    limits = _native.kernels.Limits(-math.inf, considered, iou_threshold, False)
    sizes = dense(image_sizes, torch.float32)
    _native.run("propose_by_level", sizes, *lists, min_size, limits, result)
    return result


_propose_by_level = define(
    "_propose_by_level(Tensor[] scores, Tensor[] deltas, Tensor[] anchors, Tensor image_sizes,"
    f" {LIMITS}, float min_size) -> {SELECTED}",
    _kernel,
    _fake,
    exports=False,
)
