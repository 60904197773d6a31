"""`select_from_grids`, on every instruction set and device."""

import math

import pytest
import torch
from torch.testing import assert_close

from roiserve_ops import select_from_grids
from testing.ops import references

CANVAS, CLASSES, SCALES = (96, 160), 4, [1.0, 1.2]
LIMITS = {"min_score": 0.1, "iou_threshold": 0.45, "pre_nms_top_n": 500, "post_nms_top_n": 60}


def inputs():
    return [torch.randn(2, 27, 3, 5), torch.randn(2, 18, 12, 10)], 10 + 40 * torch.rand(5, 2)


def every_candidate(grids, anchors):
    boxes, scores, sizes = [], [], anchors.split([3, 2])
    for grid, size, scale in zip(grids, sizes, SCALES, strict=True):
        logits = grid.permute(1, 2, 0).unflatten(2, (len(size), -1))
        y, x = torch.meshgrid(*map(torch.arange, grid.shape[1:]), indexing="ij")
        cells = (
            torch.stack([x, y], -1)[:, :, None] + (logits[..., :2].sigmoid() - 0.5) * scale + 0.5
        )
        centres = cells * torch.tensor(CANVAS[::-1]) / torch.tensor(grid.shape[:0:-1])
        halves = logits[..., 2:4].exp() * size / 2
        boxes.append(torch.cat([centres - halves, centres + halves], -1).flatten(0, 2))
        scores.append((logits[..., 4:5].sigmoid() * logits[..., 5:].sigmoid()).flatten())
    return torch.cat(boxes).repeat_interleave(CLASSES, 0), torch.cat(scores)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("min_score", "considered"), [(0.01, 70), (0.3, 2000), (0.99, 9)])
def test_it_matches_the_steps_done_one_by_one(device, layout, min_score, considered):
    (grids, anchors), wanted = inputs(), torch.tensor([[1, 1, 1, 1], [0, 1, 1, 0]]).bool()
    selected = select_from_grids(
        [grid.to(device, memory_format=layout) for grid in grids],
        anchors.to(device),
        CANVAS,
        **LIMITS | {"min_score": min_score, "pre_nms_top_n": considered},
        centre_scales=SCALES,
        wanted=wanted.to(device),
    )
    for image in range(2):
        boxes, scores = every_candidate([grid[image] for grid in grids], anchors)
        labels = torch.arange(len(scores)) % CLASSES
        best = scores.argsort(descending=True)
        best = best[(scores[best] >= min_score) & wanted[image, labels[best]]][:considered]
        kept = best[references.nms_by_label(boxes[best], scores[best], labels[best], 0.45)][:60]
        assert selected.counts[image] == len(kept)
        assert selected.indices[image].tolist() == kept.tolist() + [-1] * (60 - len(kept))
        assert_close(selected.boxes[image, : len(kept)].cpu(), boxes[kept], atol=1e-3, rtol=0)
        assert_close(selected.scores[image, : len(kept)].cpu(), scores[kept])


def test_nan_and_boxes_of_infinite_size_are_left_out(device):
    grid = torch.full((1, 6, 1, 8), 3.0)
    grid[0, :, 0, :6].fill_diagonal_(math.nan)
    grid[0, 2, 0, 6] = 1000
    selected = select_from_grids([grid.to(device)], torch.ones(1, 2).to(device), CANVAS, **LIMITS)
    assert selected.indices[0, :2].tolist() == [7, -1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"anchors": torch.ones(4, 2)}, "for each of 4 anchors"),
        ({"grids": []}, "grids must be from 1 to 8"),
        ({"grids": [torch.ones(1, 27, 2, 2), torch.ones(2, 18, 2, 2)]}, "must have shapes"),
        ({"wanted": torch.ones(3, 4)}, "wanted must have shape"),
        ({"centre_scales": [1.0]}, "one for each grid"),
        ({"min_score": 0}, "min_score must be above 0"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    grids, anchors = inputs()
    with pytest.raises(ValueError, match=cause):
        select_from_grids(
            **{"grids": grids, "anchors": anchors, "canvas": CANVAS} | LIMITS | change
        )
