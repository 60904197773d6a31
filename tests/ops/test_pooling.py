"""The pooling kernels' numbers, on every instruction set and device."""

import math
import random

import pytest
import torch
import torchvision
from torch.testing import assert_close

from roiserve_ops import ps_roi_align, ps_roi_pool
from tests.ops import references

both_operators = pytest.mark.parametrize("operator", [ps_roi_pool, ps_roi_align])
LAYOUTS = {
    "nchw": lambda maps: maps,
    "channels_last": lambda maps: maps.contiguous(memory_format=torch.channels_last),
    "strided": lambda maps: maps.repeat_interleave(2, dim=3)[..., ::2],
}


def random_case(seed, groups):
    """Boxes cross every border. The depths reach each width of tile, whole and partial."""
    pick = random.Random(seed)
    depth = [1, 4, 8, 13, 21, 32, 35][seed % 7]
    images, rows, columns = pick.randint(1, 2), pick.randint(1, 9), pick.randint(1, 11)
    dtype = torch.float64 if seed % 4 == 3 else torch.float32
    maps = torch.randn(images, depth * math.prod(groups), rows, columns, dtype=dtype)
    boxes = references.random_boxes(6, extent=40, largest=40) - 12
    return maps, torch.cat([torch.randint(images, (6, 1)), boxes], dim=1).to(dtype)


def assert_same_both_ways(ours, theirs, maps, rois, layout, device):
    our_maps = LAYOUTS[layout](maps.to(device)).detach().requires_grad_()
    their_maps = maps.clone().requires_grad_()
    actual, expected = ours(our_maps, rois.to(device)), theirs(their_maps, rois)
    assert_close(actual.cpu(), expected)
    grad = torch.randn_like(expected)
    actual.backward(grad.to(device))
    expected.backward(grad)
    assert_close(our_maps.grad.cpu(), their_maps.grad)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(7))
def test_align_matches_torchvision(device, layout, seed):
    bins = [(3, 3), (1, 1), (2, 5), (5, 4), (7, 7), (2, 2), (3, 1)][seed]
    settings = (bins, 0.25, [2, -1, 1, 0, 3][seed % 5])
    assert_same_both_ways(
        lambda *tensors: ps_roi_align(*tensors, *settings),
        lambda *tensors: torchvision.ops.ps_roi_align(*tensors, *settings),
        *random_case(seed, bins),
        layout,
        device,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(7))
def test_pool_matches_the_reference(device, layout, seed):
    bins = [(3, 3), (7, 7), (2, 5), (6, 4), (1, 1), (2, 2), (3, 1)][seed]
    groups = [bins, bins, (4, 2), (3, 3), (1, 1), (3, 3), bins][seed]
    assert_same_both_ways(
        lambda *tensors: ps_roi_pool(*tensors, bins, 0.25, groups),
        lambda *tensors: references.ps_roi_pool(*tensors, bins, 0.25, groups),
        *random_case(seed, groups),
        layout,
        device,
    )


@both_operators
@pytest.mark.parametrize("column", range(5))
def test_unusable_boxes_give_zeros_and_no_gradient(device, operator, column):
    values = [math.nan, math.inf, -math.inf] + ([-1, 2, 1e30] if column == 0 else [])
    rois = torch.tensor([[1.0, 1, 1, 5, 5]], device=device).repeat(len(values), 1)
    rois[:, column] = torch.tensor(values)
    maps = torch.randn(2, 8, 6, 6, device=device, requires_grad=True)
    pooled = operator(maps, rois, 2)
    pooled.sum().backward()
    assert not pooled.any()
    assert not maps.grad.any()


@both_operators
def test_huge_inverted_and_empty_boxes_give_finite_results(device, operator):
    corners = [[-3e38, -3e38, 3e38, 3e38], [0, 0, 1e9, 1e9], [5, 5, 1, 1], [2, 2, 2, 2]]
    maps = torch.randn(1, 8, 6, 6, device=device, requires_grad=True)
    pooled = operator(maps, [torch.tensor(corners, device=device)], 2, 4.0)
    pooled.sum().backward()
    assert pooled.isfinite().all()
    assert maps.grad.isfinite().all()


@both_operators
def test_no_boxes(device, operator):
    maps = torch.randn(1, 8, 4, 4, device=device, requires_grad=True)
    pooled = operator(maps, torch.empty(0, 5, device=device), 2)
    pooled.sum().backward()
    assert pooled.shape == (0, 2, 2, 2)
    assert not maps.grad.any()


@both_operators
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_result(device, operator, dtype):
    maps = torch.randn(1, 18, 9, 9, device=device).to(dtype)
    boxes = [references.random_boxes(5, extent=900, largest=900).to(device)]
    expected = operator(maps.float(), boxes, 3, 0.005).to(dtype)
    assert torch.equal(operator(maps, boxes, 3, 0.005), expected)
