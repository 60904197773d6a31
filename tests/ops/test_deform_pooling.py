"""Deformable pooling on a pyramid. test_shared_cases.py has mmcv's own numbers."""

import math

import pytest
import torch
from torch.testing import assert_close

from roiserve_ops import deform_pyramid_roi_align, pyramid_roi_align
from testing.ops import references
from testing.ops.references import random_boxes

SCALES = [1 / 8, 1 / 16, 1 / 32]


def scene(boxes, device="cpu"):
    levels = [torch.randn(2, 8, int(320 * scale), int(384 * scale)) for scale in SCALES]
    corners = random_boxes(boxes, extent=90, largest=300) - 20
    rois = torch.cat([torch.randint(2, (boxes, 1)), corners], dim=1)
    return [maps.to(device) for maps in levels], rois.to(device)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("samples", [0, 2])
def test_matches_torchvisions_align_of_each_moved_bin(device, samples, layout):
    (levels, rois), offset = scene(12), torch.randn(12, 2, 3, 4) / 4
    pooled = deform_pyramid_roi_align(
        [maps.to(device, memory_format=layout) for maps in levels],
        *(rois.to(device), offset.to(device), (3, 4), SCALES, samples),
        canonical_scale=100,
    )
    sides = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt()
    level_of = (sides / 100).log2().floor().clamp(-1, 1).long() + 1
    assert len(level_of.unique()) == len(SCALES)
    for level, (maps, scale) in enumerate(zip(levels, SCALES, strict=True)):
        own = level_of == level
        expected = references.deform_roi_align(maps, rois[own], offset[own], scale, samples)
        assert_close(pooled.cpu()[own], expected, rtol=0, atol=3e-5)


def test_bins_that_all_read_many_cells_fit_any_table(device):
    """49 bins of 12 by 12 cells have more taps than one box's unmoved bins can."""
    maps, rois = torch.randn(1, 8, 80, 80), torch.tensor([[0.0, 1, 1, 79, 79]])
    offset = torch.randn(1, 2, 7, 7) / 50
    pooled = deform_pyramid_roi_align([maps.to(device)], rois.to(device), offset.to(device), 7, [1])
    assert_close(pooled.cpu(), references.deform_roi_align(maps, rois, offset, 1, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_zero_offsets_give_aligned_pooling(default_device, dtype):
    levels, rois = scene(5, default_device)
    levels, offset = [maps.to(dtype) for maps in levels], rois.new_zeros(5, 2, 7, 7)
    pooled = deform_pyramid_roi_align(levels, rois, offset, 7, SCALES, 2)
    assert torch.equal(pooled, pyramid_roi_align(levels, rois, 7, SCALES, 2, aligned=True))


def test_offsets_that_are_not_finite_move_a_bin_off_the_map(device):
    offset = torch.zeros(1, 2, 1, 5, device=device)
    offset[0, 0, 0, :4] = torch.tensor([math.nan, math.inf, -math.inf, 3e38])
    maps, rois = offset.new_ones(1, 4, 9, 9), offset.new_tensor([[0, 1, 1, 6, 6]])
    pooled = deform_pyramid_roi_align([maps], rois, offset, (1, 5), [1], 2)
    assert pooled[0, 0, 0].tolist() == [0, 0, 0, 0, 1]


def test_offsets_must_match_the_bins_and_get_no_gradient():
    (levels, rois), offset = scene(3), torch.zeros(3, 2, 2, 2, requires_grad=True)
    with pytest.raises(ValueError, match=r"offset must have shape \[K, 2, 4, 4\]"):
        deform_pyramid_roi_align(levels, rois, offset, 4, SCALES)
    with pytest.raises(ValueError, match=r"offset must have shape \[2,"):
        deform_pyramid_roi_align(levels, rois[:2], offset, 2, SCALES)
    with pytest.raises(RuntimeError, match="offset has no gradient"):
        deform_pyramid_roi_align(levels, rois, offset, 2, SCALES).sum().backward()
