"""Soft-NMS, on the CPU and CUDA. test_shared_cases.py has mmcv's own numbers."""

import math

import pytest
import torch
from torch.testing import assert_close

from roiserve_ops import soft_select_boxes
from testing.ops import references
from testing.ops.references import random_boxes

LINEAR = {"iou_threshold": 0.3, "sigma": 0.0, "pre_nms_top_n": 9, "post_nms_top_n": 9}


def kept_of(device, boxes, scores, **settings):
    """One image's indices and scores."""
    tensors = (torch.tensor([rows], dtype=torch.float32, device=device) for rows in (boxes, scores))
    kept = soft_select_boxes(*tensors, **LINEAR | settings)
    return kept.indices[0, : kept.counts[0]].tolist(), kept.scores[0, : kept.counts[0]].tolist()


@pytest.mark.parametrize("sigma", [0.0, 0.5])
@pytest.mark.parametrize(
    ("count", "classes", "before", "after"), [(0, 0, 5, 5), (40, 0, 99, 45), (700, 3, 300, 30)]
)
def test_matches_the_reference(default_device, sigma, count, classes, before, after):
    boxes, scores = random_boxes(2, count, extent=30), (torch.rand(2, count) * 50).round() / 50
    labels = torch.randint(classes or 1, (2, count))
    selected = soft_select_boxes(
        *(tensor.to(default_device) for tensor in (boxes, scores, labels)[: 3 if classes else 2]),
        iou_threshold=0.3,
        sigma=sigma,
        pre_nms_top_n=before,
        post_nms_top_n=after,
        min_score=0.2,
        min_decayed_score=0.05,
    )
    for image, kept in enumerate(zip(*(tensor.cpu() for tensor in selected), strict=True)):
        best = scores[image].argsort(descending=True, stable=True)[:before]
        given = best[scores[image, best] >= 0.2].sort().values
        candidates = (tensor[image, given] for tensor in (boxes, scores, labels))
        order, decayed = references.soft_nms(*candidates, 0.3, sigma, 0.05, after)
        padding = after - len(order)
        assert kept[0].tolist() == given[order].tolist() + [-1] * padding
        assert torch.equal(
            kept[1], torch.cat([boxes[image, given[order]], torch.zeros(padding, 4)])
        )
        assert_close(kept[2], torch.cat([decayed, torch.zeros(padding)]))
        assert kept[3] == len(order)


def test_the_linear_rule_starts_at_the_threshold_and_the_gaussian_has_none(default_device):
    pair = (default_device, [[0, 0, 4, 1], [0, 0, 1, 1]], [1, 0.5])  # their IoU is a quarter
    assert kept_of(*pair, iou_threshold=0.25) == ([0, 1], [1, 0.375])
    assert kept_of(*pair, iou_threshold=0.26) == ([0, 1], [1, 0.5])
    assert kept_of(*pair, sigma=0.25)[1] == pytest.approx([1, 0.5 * math.exp(-0.25)])


def test_each_least_score_applies_to_its_own_kind(default_device):
    pair = (default_device, [[0, 0, 2, 1], [0, 0, 1, 1]], [1, 0.5])
    assert kept_of(*pair, min_score=0.5, min_decayed_score=0.25) == ([0, 1], [1, 0.25])
    assert kept_of(*pair, min_score=0.51)[0] == [0]
    assert kept_of(*pair, min_decayed_score=0.26)[0] == [0]
    assert kept_of(*pair, min_decayed_score=2)[0] == [0]  # as in mmcv, the best always stays


@pytest.mark.parametrize("sigma", [0.0, 0.5])
def test_odd_boxes_overlap_nothing_and_nan_scores_are_dropped(default_device, sigma):
    box, empty = [0, 0, 9, 9], [1, 1, 1, 1]
    boxes = [box, [0, math.nan, 9, 9], empty, empty, [9, 9, 0, 0], [0, 0, math.inf, 9], box]
    scores = [7, 6, 5, 4, 3, 2, math.nan]
    assert kept_of(default_device, boxes, scores, sigma=sigma) == ([0, 1, 2, 3, 4, 5], scores[:6])


@pytest.mark.parametrize("name", ["sigma", "min_decayed_score"])
@pytest.mark.parametrize("value", [-1.0, math.nan])
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be at least 0"):
        kept_of("cpu", [[0, 0, 1, 1]], [1], **{name: value})
