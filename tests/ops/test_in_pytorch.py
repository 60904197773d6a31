"""The operators as citizens of PyTorch: registration, argument checks, threads and streams."""

from functools import partial

import pytest
import torch
import torchvision
from torch.testing import assert_close

from roiserve_ops import batched_nms, nms, propose, ps_roi_align, ps_roi_pool, select_boxes
from tests.ops.references import random_boxes

LIMITS = {"iou_threshold": 0.5, "pre_nms_top_n": 30, "post_nms_top_n": 10}
MAPS, ROIS = torch.zeros(1, 8, 4, 4), torch.zeros(3, 5)
BOXES, SCORES = torch.zeros(3, 4), torch.zeros(3)


def arguments_of(name, device):
    maps = torch.randn(2, 8, 7, 7).contiguous(memory_format=torch.channels_last)
    rois = torch.cat([torch.randint(2, (5, 1)), random_boxes(5)], dim=1)
    boxes, scores, labels = random_boxes(2, 50), torch.rand(2, 50), torch.randint(3, (2, 50))
    arguments = {
        "ps_roi_pool": (maps.requires_grad_(), rois, [2, 2], 0.05, [2, 2]),
        "ps_roi_align": (maps, rois, [2, 2], 0.05, 2),
        "nms": (boxes[0], scores[0], 0.5),
        "batched_nms": (boxes[0], scores[0], labels[0], 0.5),
        "select_boxes": (boxes, scores, labels, 0.5, 30, 10, 0.1),
        "propose": (scores, boxes / 200, boxes[0], torch.full((2, 2), 99.0), 0.5, 30, 10, 1.0),
    }[name]
    return tuple(
        one.detach().to(device).requires_grad_(one.requires_grad) if torch.is_tensor(one) else one
        for one in arguments
    )


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name", ["ps_roi_pool", "ps_roi_align", "nms", "batched_nms", "select_boxes", "propose"]
)
def test_opcheck(name, where):
    results = torch.library.opcheck(getattr(torch.ops.roiserve, name), arguments_of(name, where))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("operator", [ps_roi_pool, ps_roi_align])
def test_first_and_second_derivatives(operator):
    maps = torch.randn(1, 4, 4, 4, dtype=torch.float64, requires_grad=True)
    pool = partial(operator, boxes=[random_boxes(3)], output_size=2, spatial_scale=0.03)
    assert torch.autograd.gradcheck(pool, maps)
    assert torch.autograd.gradgradcheck(pool, maps)


def test_a_list_of_boxes_has_one_entry_an_image():
    maps, boxes = torch.randn(3, 8, 9, 9), [random_boxes(2), random_boxes(0), random_boxes(3)]
    assert_close(
        ps_roi_align(maps, boxes, 2, 0.05), torchvision.ops.ps_roi_align(maps, boxes, 2, 0.05)
    )


@pytest.mark.parametrize("operator", [ps_roi_pool, ps_roi_align])
def test_gradients_are_the_same_at_any_thread_count(operator):
    maps, boxes = torch.randn(1, 21 * 49, 12, 12, requires_grad=True), [random_boxes(200)]
    threads, grads = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            pooled = operator(maps, boxes, 7, 0.1)
            grads += torch.autograd.grad(pooled, maps, pooled.detach())
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(grad, grads[0]) for grad in grads)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ps_roi_pool", "ps_roi_align", "select_boxes", "propose"])
def test_cuda_graphs_capture_the_kernels(name):
    """Capture fails on any wait for the host, and misses work on another stream."""
    operator, arguments = getattr(torch.ops.roiserve, name), arguments_of(name, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        operator(*arguments)
        with torch.cuda.graph(graph):
            captured = operator(*arguments)
        arguments[0].mul_(0.5)
        graph.replay()
        assert_close(captured, operator(*arguments))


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
