"""The pooling kernels' numbers, on every instruction set and device."""

import math
import random

import pytest
import torch
import torchvision
from torch.testing import assert_close

import roiserve_ops as ops
from testing.ops import references
from testing.ops.memoisation import call_once
from testing.ops.poolers import POOLERS, every_pooler

LAYOUTS = {
    "nchw": lambda maps: maps,
    "channels_last": lambda maps: maps.contiguous(memory_format=torch.channels_last),
    "strided": lambda maps: maps.repeat_interleave(2, dim=3)[..., ::2],
}
# These reach each width of tile, whole and partial, and a second patch on CUDA.
DEPTHS = [1, 4, 8, 13, 21, 32, 35, 72]
BINS = [(3, 3), (8, 7), (2, 5), (5, 4), (7, 7), (2, 2), (3, 2), (2, 3)]
every_seed = pytest.mark.parametrize("seed", range(len(DEPTHS)))


def random_case(seed, groups=(1, 1), classes=1):
    """Boxes cross every border of the maps, at a scale of 0.25."""
    pick = random.Random(seed)
    images, rows, columns = pick.randint(1, 2), pick.randint(1, 9), pick.randint(1, 11)
    dtype = torch.float64 if seed % 4 == 3 else torch.float32
    channels = classes * DEPTHS[seed] * math.prod(groups)
    maps = torch.randn(images, channels, rows, columns, dtype=dtype)
    boxes = references.random_boxes(6, extent=40, largest=40) - 12
    return maps, torch.cat([torch.randint(images, (6, 1)), boxes], dim=1).to(dtype)


def value_and_gradients(operator, tensors, settings):
    """With gradients for all tensors but the boxes, which come second."""
    leaves = [tensor.detach().requires_grad_(i != 1) for i, tensor in enumerate(tensors)]
    pooled = operator(*leaves, *settings)
    del leaves[1]
    seeded = torch.Generator().manual_seed(1)
    grad = torch.randn(pooled.shape, dtype=pooled.dtype, generator=seeded).to(pooled.device)
    return pooled.detach(), *torch.autograd.grad(pooled, leaves, grad, materialize_grads=True)


@pytest.fixture
def assert_same_both_ways(device):
    """Compares values and gradients, in each layout."""

    def check(ours, theirs, tensors, *settings):
        expected = call_once(value_and_gradients, theirs, tensors, settings)
        for name, layout in LAYOUTS.items():
            laid_out = [layout(tensor) if tensor.ndim == 4 else tensor for tensor in tensors]
            try:
                torch.use_deterministic_algorithms(name == "strided")  # other kernels, on CUDA
                actual = value_and_gradients(
                    ours, [tensor.to(device) for tensor in laid_out], settings
                )
            finally:
                torch.use_deterministic_algorithms(False)
            assert_close(actual, expected, check_device=False)
            assert actual[0].is_contiguous()

    return check


@every_seed
def test_roi_pool_matches_torchvision(assert_same_both_ways, seed):
    maps, rois = random_case(seed)
    tied = (maps * 2).round()
    assert_same_both_ways(ops.roi_pool, torchvision.ops.roi_pool, (tied, rois), BINS[seed], 0.25)


@every_seed
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_roi_pool_gives_torchvisions_argmax_or_leaves_it_out(device, seed, layout):
    maps, rois = random_case(seed)
    maps[maps > 1.5] = math.nan
    expected = torch.ops.torchvision.roi_pool(maps, rois, 0.25, *BINS[seed])
    arguments = (layout(maps.to(device)), rois.to(device), BINS[seed], 0.25)
    actual = (*ops.roi_pool(*arguments, return_argmax=True), ops.roi_pool(*arguments))
    assert_close(actual, (*expected, expected[0]), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_roi_pool_backward_adds_into_a_buffer(device, layout):
    maps = torch.randn(2, 3, 5, 6, requires_grad=True)
    boxes = [references.random_boxes(700), references.random_boxes(400)]
    grad = torch.randint(-3, 4, (1100, 3, 2, 2)).float()
    torchvision.ops.roi_pool(maps, boxes, 2, 0.05).backward(grad)

    boxes = [image_boxes.to(device) for image_boxes in boxes]
    _, argmax = ops.roi_pool(maps.to(device), boxes, 2, 0.05, return_argmax=True)
    buffer = layout(torch.ones(maps.shape, device=device))
    assert (
        ops.roi_pool_backward(grad.to(device), boxes, argmax, maps.shape, add_to=buffer) is buffer
    )
    assert torch.equal(buffer.cpu(), maps.grad + 1)


@every_seed
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_matches_torchvision(assert_same_both_ways, seed, aligned):
    settings = (BINS[seed], 0.25, [2, -1, 1, 0, 3][seed % 5], aligned)
    assert_same_both_ways(ops.roi_align, torchvision.ops.roi_align, random_case(seed), *settings)


@pytest.mark.parametrize(("depth", "canonical"), [(5, (224, 4)), (16, (100, 3))])
def test_pyramid_matches_torchvision(assert_same_both_ways, depth, canonical):
    sides = torch.cat([torch.tensor([50.0, 100, 112, 200, 224, 448]), 20 * 32 ** torch.rand(14)])
    corners = torch.randint(200, (20, 2))
    boxes = torch.cat([corners, corners + sides[:, None]], dim=1)
    boxes[6:, 2] += 30
    levels = [torch.randn(2, depth, 256 // stride, 320 // stride) for stride in (8, 16, 32)]
    peer = torchvision.ops.MultiScaleRoIAlign(
        list("012"), 3, 2, canonical_scale=canonical[0], canonical_level=canonical[1]
    )

    def theirs(first, boxes, *rest):
        named = dict(zip("012", [first, *rest], strict=True))
        return peer(named, list(boxes.chunk(2)), [(256, 320)] * 2)

    def ours(first, boxes, *rest):
        scales = [1 / 8, 1 / 16, 1 / 32]
        return ops.pyramid_roi_align(
            [first, *rest], boxes.chunk(2), 3, scales, 2, False, *canonical
        )

    assert_same_both_ways(ours, theirs, (levels[0], boxes, *levels[1:]))


@every_seed
def test_grid_matches_the_reference(assert_same_both_ways, seed):
    maps, rois = random_case(seed)
    settings = (BINS[seed], 0.25, [None, "avg", "max"][seed % 3])
    tensors = (maps.double(), rois.double())
    assert_same_both_ways(ops.roi_align_grid, references.roi_align_grid, tensors, *settings)


@every_seed
def test_ps_roi_align_matches_torchvision(assert_same_both_ways, seed):
    tensors = random_case(seed, BINS[seed])
    settings = (BINS[seed], 0.25, [2, -1, 1, 0, 3][seed % 5])
    assert_same_both_ways(ops.ps_roi_align, torchvision.ops.ps_roi_align, tensors, *settings)


@every_seed
def test_ps_roi_pool_matches_the_reference(assert_same_both_ways, seed):
    groups = [(3, 3), (7, 7), (4, 2), (3, 3), (1, 1), (3, 3), (3, 1), (1, 2)][seed]
    settings = (BINS[seed], 0.25, groups)
    tensors = random_case(seed, groups)
    assert_same_both_ways(ops.ps_roi_pool, references.ps_roi_pool, tensors, *settings)


@every_seed
def test_deformable_matches_the_reference(assert_same_both_ways, seed):
    bins = [(3, 3), (4, 2), (2, 3)][seed % 3]
    groups, parts = [(bins, bins), ((1, 1), (2, 1)), ((1, 1), bins), ((2, 2), (1, 1))][seed % 4]
    classes = 1 + (seed + 2) % 3
    maps, rois = random_case(seed, groups, classes)
    tensors = [tensor.double() for tensor in (maps, rois, torch.randn(6, 2 * classes, *parts))]
    settings = (bins, 0.25, groups, 1 + seed % 4, 0.2)
    assert_same_both_ways(ops.deform_ps_roi_pool, references.deform_ps_roi_pool, tensors, *settings)


def test_no_offset_is_an_offset_of_zero(device):
    maps, rois = (tensor.to(device) for tensor in random_case(4, (3, 3)))
    zeros = torch.zeros(6, 2, 3, 3, device=device)
    unmoved, moved = (ops.deform_ps_roi_pool(maps, rois, by, 3, 0.25) for by in (None, zeros))
    assert torch.equal(unmoved, moved)
    assert unmoved.any()


@every_pooler
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_result(device, pool, dtype):
    maps = torch.randn(1, 8, 9, 9, device=device).to(dtype)
    boxes = [references.random_boxes(5, extent=900, largest=900).to(device)]
    assert torch.equal(pool(maps, boxes, 0.005), pool(maps.float(), boxes, 0.005).to(dtype))


@pytest.mark.parametrize("name", [name for name in POOLERS if name != "pyramid"])
def test_half_precision_rounds_only_the_gradient(name):
    """The test's pyramid is left out, since it adds its levels' gradients in half precision."""
    maps = (100 + torch.randn(1, 8, 9, 9)).bfloat16().requires_grad_()
    boxes = [references.random_boxes(50)]
    rounded, exact = (POOLERS[name](tensor, boxes, 0.05) for tensor in (maps, maps.float()))
    grad = torch.randn_like(rounded)
    (actual,), (expected,) = (
        torch.autograd.grad(tensor, maps, grad) for tensor in (rounded, exact)
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("side", [386, 387, 900])
def test_boxes_as_large_as_maps_that_fill_the_table_of_taps(default_device, side):
    """The tuned kernels take square maps of up to 386 cells in 7 bins, and the plain ones more."""
    maps = torch.randn(1, 4, side, side).contiguous(memory_format=torch.channels_last)
    rois = torch.tensor([[0, 0, 0, side, side], [0, 0.3, 0.7, side - 1.1, side - 0.2]])
    for name in ("roi_align", "roi_pool"):
        actual = getattr(ops, name)(maps.to(default_device), rois.to(default_device), 7)
        assert_close(actual.cpu(), getattr(torchvision.ops, name)(maps, rois, 7))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("depth", "bins"), [(8, 7), (136, 7), (264, 2), (24, 14), (12, 3)])
def test_half_precision_matches_torchvision_over_whole_and_partial_slabs(
    device, dtype, depth, bins
):
    maps = torch.randn(2, depth, 9, 11).to(dtype, memory_format=torch.channels_last)
    rois = torch.cat(
        [torch.randint(2, (3, 1)), references.random_boxes(3, extent=40, largest=40) - 5], dim=1
    )
    expected = torchvision.ops.roi_align(maps.float(), rois, bins, 0.25, -1, True)
    actual = ops.roi_align(maps.to(device), rois.to(device), bins, 0.25, -1, True)
    assert_close(actual.cpu(), expected.to(dtype))
