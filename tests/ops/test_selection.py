"""The selection kernels' numbers, on every instruction set and device."""

import math

import pytest
import torch
import torchvision
from torch.testing import assert_close

from roiserve_ops import batched_nms, nms, propose, select_boxes
from roiserve_ops.serving.proposals import propose_by_level
from testing.ops import references
from testing.ops.references import random_boxes


def tied_scores(*shape):
    return (torch.randn(*shape) * 20).round() / 20


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 257, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_matches_torchvision(device, count, dtype):
    boxes, scores = random_boxes(count).to(dtype), tied_scores(count).to(dtype)
    kept = nms(boxes.to(device), scores.to(device), 0.45)
    assert torch.equal(kept.cpu(), torchvision.ops.nms(boxes, scores, 0.45))


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.2, 0.3, 0.5, 0.6, 1.0])
def test_nms_matches_torchvision_where_iou_equals_the_threshold(device, threshold):
    boxes, scores = random_boxes(150, extent=6, largest=5).round(), torch.rand(150)
    kept = nms(boxes.to(device), scores.to(device), threshold)
    assert torch.equal(kept.cpu(), torchvision.ops.nms(boxes, scores, threshold))


def test_nms_tells_apart_scores_that_float32_cannot(device):
    boxes = torch.tensor([[0, 0, 9, 9]] * 3, dtype=torch.float64, device=device)
    scores = torch.tensor([0.5, 0.5 + 1e-12, 0.5], dtype=torch.float64, device=device)
    assert nms(boxes, scores, 0.5).tolist() == [1]


def test_nan_scores_come_last_and_nan_boxes_overlap_nothing(device):
    box = [0, 0, 9, 9]
    boxes = torch.tensor([box, [0, math.nan, 9, 9], box, [20, 20, 30, 30]], device=device)
    scores = torch.tensor([math.nan, 0.9, 0.5, math.nan], device=device)
    assert nms(boxes, scores, 0.5).tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
def test_batched_nms_matches_torchvision_label_by_label(device, dtype):
    boxes, scores = random_boxes(700), tied_scores(700)
    labels = (torch.randint(-2, 5, (700,)) * 100_003).to(dtype)
    kept = batched_nms(boxes.to(device), scores.to(device), labels.to(device), 0.3)
    assert torch.equal(kept.cpu(), references.nms_by_label(boxes, scores, labels, 0.3))


def assert_rows(selected, image, indices, boxes, scores):
    """The real rows, and the padding after them."""
    padding = selected.indices.shape[1] - len(indices)
    assert selected.counts[image] == len(indices)
    assert selected.indices[image].tolist() == indices.tolist() + [-1] * padding
    assert_close(selected.boxes[image].cpu(), torch.cat([boxes, torch.zeros(padding, 4)]))
    assert selected.scores[image].tolist() == scores[indices].tolist() + [0] * padding


@pytest.mark.parametrize(
    ("before", "after", "min_score"),
    [(1, 3, -9), (300, 20, 0), (300, 400, -9), (5000, 90, 1), (1499, 7, -9), (100, 5, 9)],
)
def test_select_boxes_treats_each_image_alone(device, before, after, min_score):
    boxes, scores, labels = random_boxes(2, 1500), tied_scores(2, 1500), torch.randint(3, (2, 1500))
    selected = select_boxes(
        *(tensor.to(device) for tensor in (boxes, scores, labels)),
        iou_threshold=0.4,
        pre_nms_top_n=before,
        post_nms_top_n=after,
        min_score=min_score,
    )
    for image in range(2):
        best = scores[image].argsort(descending=True, stable=True)[:before]
        best = best[scores[image, best] >= min_score]
        candidates = (tensor[image, best] for tensor in (boxes, scores, labels))
        kept = best[references.nms_by_label(*candidates, 0.4)][:after]
        assert_rows(selected, image, kept, boxes[image, kept], scores[image])


def test_the_cut_falls_by_index_among_equal_scores(device):
    x = torch.arange(700.0, device=device)
    boxes = torch.stack([x, x, x + 1, x + 1], dim=1)[None]
    selected = select_boxes(
        boxes, torch.ones_like(x)[None], iou_threshold=0.5, pre_nms_top_n=300, post_nms_top_n=700
    )
    assert selected.indices[0].tolist() == list(range(300)) + [-1] * 400


@pytest.mark.parametrize(
    ("before", "after", "min_size"), [(600, 50, 0), (200, 300, 12), (3000, 40, 3.1)]
)
def test_propose_matches_torchvisions_steps(device, before, after, min_size):
    scores, deltas, anchors = tied_scores(2, 1200), torch.randn(2, 1200, 4) / 3, random_boxes(1200)
    deltas[:, :30, 2:] += 5  # beyond the cap on growth
    sizes = torch.tensor([[120, 150], [90, 70]])
    selected = propose(
        *(tensor.to(device) for tensor in (scores, deltas, anchors, sizes)),
        iou_threshold=0.7,
        pre_nms_top_n=before,
        post_nms_top_n=after,
        min_size=min_size,
    )
    for image, size in enumerate(sizes.tolist()):
        settings = (size, 0.7, before, after, min_size)
        expected = references.propose(scores[image], deltas[image], anchors, *settings)
        assert_rows(selected, image, *expected, scores[image])


def test_propose_leaves_out_boxes_that_decode_to_nan(device):
    deltas = torch.zeros(1, 5, 4, device=device)
    deltas[0, :4].fill_diagonal_(math.nan)
    selected = propose(
        torch.ones(1, 5, device=device),
        deltas,
        random_boxes(5).to(device),
        torch.tensor([[200, 200]], device=device),
        iou_threshold=1,
        pre_nms_top_n=5,
        post_nms_top_n=2,
    )
    assert selected.indices.tolist() == [[4, -1]]


@pytest.mark.parametrize(("before", "after"), [(100, 100), (300, 20), (2000, 1500)])
def test_each_level_of_a_pyramid_gets_torchvisions_proposals(device, before, after):
    counts, sizes = (1200, 300, 75, 1), torch.tensor([[120, 150], [90, 70]])
    scores = [tied_scores(2, count) for count in counts]
    deltas = [torch.randn(2, count, 4) / 3 for count in counts]
    anchors = [random_boxes(count) for count in counts]
    by_level = propose_by_level(
        *([tensor.to(device) for tensor in levels] for levels in (scores, deltas, anchors)),
        sizes.to(device),
        iou_threshold=0.7,
        pre_nms_top_n=before,
        post_nms_top_n=after,
        min_size=2,
    )
    for level in range(len(counts)):
        selected = by_level._make(field[:, level] for field in by_level)
        for image, size in enumerate(sizes.tolist()):
            given = (scores[level][image], deltas[level][image], anchors[level])
            expected = references.propose(*given, size, 0.7, before, after, 2)
            assert_rows(selected, image, *expected, scores[level][image])
