"""Boxes, offsets and indices that no detector should make, on every instruction set and device."""

import math

import pytest
import torch
from torch.testing import assert_close

import roiserve_ops as ops
from roiserve_ops import _native
from testing.ops.poolers import every_pooler

EXTREMES = [-3e38, -1e20, -3e9, -1.0, -0.0, 1e-40, 2.0, 5.5, 3e9, 1e20, 3e38]


def pooled_and_gradient(pool, maps, boxes, scale):
    maps = maps.detach().requires_grad_()
    pooled = pool(maps, boxes, scale)
    return pooled, *torch.autograd.grad(pooled.sum(), maps)


@every_pooler
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_unusable_boxes_give_zeros_and_no_gradient(device, pool, layout):
    faults = [(column, x) for column in range(5) for x in (math.nan, math.inf, -math.inf)]
    faults += [(0, -1), (0, 2), (0, 1e30)]
    rois = torch.tensor([[1.0, 1, 1, 5, 5]]).repeat(len(faults), 1)
    for roi, (column, value) in zip(rois, faults, strict=True):
        roi[column] = value
    maps = torch.randn(2, 8, 6, 6, device=device).contiguous(memory_format=layout)
    assert not any(map(torch.any, pooled_and_gradient(pool, maps, rois.to(device), 1.0)))


@every_pooler
@pytest.mark.parametrize("scale", [0.25, 4.0])
def test_huge_inverted_and_empty_boxes_give_the_cpus_finite_results(
    device, pool, scale, monkeypatch
):
    boxes = torch.tensor(EXTREMES)[torch.randint(len(EXTREMES), (30, 4))]
    boxes[:4] = torch.tensor([[0, 0, 1e9, 1e9], [5, 5, 1, 1], [2, 2, 2, 2], [0, 0, 3e38, 3e38]])
    maps = torch.randn(1, 8, 6, 6)
    results = pooled_and_gradient(pool, maps.to(device), [boxes.to(device)], scale)
    assert all(result.isfinite().all() for result in results)
    monkeypatch.undo()  # from the emulator and the sanitizers, back to the plain CPU kernels
    _native.kernels.limit_simd(0)
    assert_close(results, pooled_and_gradient(pool, maps, [boxes], scale), check_device=False)


def test_a_box_whose_size_overflows_has_the_whole_map_in_its_first_bin(device):
    maps = torch.arange(1.0, 17, device=device).view(1, 1, 4, 4)
    boxes = [torch.tensor([[0, 0, 3e38, 3e38]], device=device)]
    assert ops.roi_pool(maps, boxes, 2, 4.0).flatten().tolist() == [16, 0, 0, 0]
    assert ops.ps_roi_pool(maps, boxes, 2, 4.0, 1).flatten().tolist() == [8.5, 0, 0, 0]
    assert not ops.roi_align(maps, boxes, 2, 4.0).any()


def test_inverted_boxes_collapse_to_their_first_corner(device):
    maps = torch.arange(36.0, device=device).view(1, 1, 6, 6)
    inverted = [torch.tensor([[4.0, 3, 1, 1]], device=device)]
    assert ops.roi_pool(maps, inverted, 1).item() == 3 * 6 + 4
    assert ops.ps_roi_pool(maps, inverted, 1).item() == 3 * 6 + 4
    assert ops.roi_align_grid(maps, inverted, 2).unique().item() == 3 * 6 + 4
    assert ops.roi_align(maps, inverted, 1).item() == 3.5 * 6 + 4.5
    assert ops.deform_ps_roi_pool(maps, inverted, None, 1, 1.0, 1, 1).item() == 2.5 * 6 + 3.5
    # Aligned boxes have no least size. Fixed samples run backwards, and adaptive ones vanish.
    assert ops.roi_align(maps, inverted, 1, 1.0, 1, aligned=True).item() == 1.5 * 6 + 2
    assert ops.roi_align(maps, inverted, 1, 1.0, 0, aligned=True).item() == 0


def test_offsets_that_are_not_finite_move_a_bin_off_the_map(device):
    values = torch.tensor([math.nan, math.inf, -math.inf, 3e38, 0, 0], device=device)
    offset = values.view(6, 1, 1, 1).repeat(1, 2, 1, 1).requires_grad_()
    boxes = torch.tensor([[1.0, 1, 4, 4]] * 5 + [[1, 1, 3e38, 3e38]], device=device)
    maps = torch.randn(1, 3, 6, 6, device=device) * 1000
    pooled = ops.deform_ps_roi_pool(maps, [boxes], offset, 1)
    pooled.sum().backward()
    for result in (pooled, offset.grad):
        assert result.flatten(1).any(1).tolist() == [False] * 4 + [True] * 2
        assert result.isfinite().all()


def test_an_argmax_off_the_map_is_ignored(device):
    argmax = torch.tensor([-1, 12, 2**31 - 1, -(2**31), 11, 0], dtype=torch.int32, device=device)
    rois = torch.tensor([[0.0, 0, 0, 3, 3], [1, 0, 0, 3, 3], [math.nan] * 5], device=device)
    grad = torch.ones(3, 1, 2, 3, device=device)
    maps_grad = ops.roi_pool_backward(grad, rois, argmax.view(2, 3).expand_as(grad), (1, 1, 3, 4))
    assert maps_grad.flatten().tolist() == [1] + [0] * 10 + [1]


def test_an_unusable_box_has_no_argmax(device):
    maps, rois = torch.randn(1, 2, 4, 4, device=device), torch.full((1, 5), 9.0, device=device)
    assert (ops.roi_pool(maps, rois, 2, return_argmax=True)[1] == -1).all()


@every_pooler
@pytest.mark.parametrize("images", [0, 1])
def test_no_boxes(device, pool, images):
    maps = torch.randn(images, 8, 4, 4, device=device)
    pooled, grad = pooled_and_gradient(pool, maps, torch.empty(0, 5, device=device), 1.0)
    assert pooled.shape in [(0, 8, 2, 2), (0, 2, 2, 2)]
    assert torch.equal(grad, torch.zeros_like(maps))
