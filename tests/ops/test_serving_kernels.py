"""The fused kernels that only the server calls, against the steps that they replace."""

import math

import pytest
import torch
import torchvision
from torch.nn import functional
from torch.testing import assert_close

from roiserve_ops.serving import winograd
from roiserve_ops.serving.epilogue import finish_convolution_
from roiserve_ops.serving.voting import pool_and_vote
from testing.ops import references
from testing.ops.memoisation import call_once

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@every_dtype
@pytest.mark.parametrize("slope", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("with_skip", [False, True])
def test_the_epilogue_adds_a_bias_activates_and_adds_a_skip(
    default_device, dtype, slope, with_skip
):
    maps, skip = torch.randn(2, 2, 24, 7, 13).to(dtype)
    bias = torch.randn(24).to(dtype)
    expected = functional.leaky_relu(maps.float() + bias[:, None, None], slope) + skip * with_skip
    maps = maps.to(default_device, memory_format=torch.channels_last)
    skip = skip.to(default_device) if with_skip else None
    assert finish_convolution_(maps, bias.to(default_device), skip, slope) is maps
    assert_close(maps.cpu(), expected.to(dtype))


def test_the_epilogue_refuses_maps_that_it_cannot_walk():
    with pytest.raises(ValueError, match="not a multiple of 8"):
        finish_convolution_(torch.zeros(1, 12, 1, 1), torch.zeros(12), None, 0)
    with pytest.raises(ValueError, match="channels-last"):
        finish_convolution_(torch.zeros(1, 8, 2, 2), torch.zeros(8), None, 0)


def ordered_by_bin(maps, channels):
    """The padding is NaN, so that it would show in any vote that it reached."""
    by_bin = maps.unflatten(1, (channels, -1)).transpose(1, 2)
    padded = functional.pad(by_bin, (0, 0, 0, 0, 0, -channels % 8), value=math.nan)
    return padded.flatten(1, 2).contiguous(memory_format=torch.channels_last)


@every_dtype
@pytest.mark.parametrize(("channels", "bins"), [(4, 7), (21, 7), (81, 7), (140, 2)])
@pytest.mark.parametrize("deformable", [False, True])
def test_a_vote_is_the_mean_of_the_pooled_bins(device, dtype, channels, bins, deformable):
    maps = torch.randn(2, channels * bins**2, 6, 8).to(dtype)
    rois = torch.cat(
        [torch.randint(2, (3, 1)), references.random_boxes(3, extent=30, largest=30) - 5], dim=1
    )
    if deformable:
        offset = torch.randn(3, 2, bins, bins)
        settings = ((bins, bins), 0.25, (bins, bins), 2, 0.1)
        pooled = call_once(references.deform_ps_roi_pool, maps.float(), rois, offset, *settings)
    else:
        offset, pooled = None, torchvision.ops.ps_roi_align(maps.float(), rois, bins, 0.25, 2)
    votes = pool_and_vote(
        ordered_by_bin(maps, channels).to(device),
        rois.to(device),
        offset.to(device) if deformable else None,
        **{"channels": channels, "bins": bins, "scale": 0.25, "samples": 2},
    )
    assert_close(votes.cpu(), pooled.mean((2, 3)))


def test_an_unusable_box_gets_no_votes(default_device):
    maps = torch.ones(1, 8 * 49, 4, 4, device=default_device)
    rois = torch.tensor([[0, 0, 0, math.nan, 3], [1, 0, 0, 3, 3], [0, 1, 1, 3, 3]])
    votes = pool_and_vote(
        maps, rois.to(default_device), None, channels=2, bins=7, scale=1, samples=2
    )
    assert_close(votes.cpu(), torch.tensor([[0.0, 0], [0, 0], [1, 1]]))


@pytest.mark.parametrize(
    ("images", "inputs", "outputs", "height", "width", "slope"),
    [(1, 32, 32, 1, 1, 1), (3, 64, 32, 7, 14, 0), (1, 32, 96, 45, 50, 0.1), (0, 32, 32, 4, 4, 0)],
)
def test_winograd_gives_the_direct_convolution(
    cpu_device, images, inputs, outputs, height, width, slope
):
    maps, bias = torch.randn(images, inputs, height, width), torch.randn(outputs)
    weight = torch.randn(outputs, inputs, 3, 3) / math.sqrt(9 * inputs)
    exact = functional.conv2d(maps.double(), weight.double(), bias.double(), padding=1)
    actual = winograd.convolve(maps, winograd.transform_filters(weight), bias, slope)
    assert_close(actual, functional.leaky_relu(exact, slope).float(), atol=2e-5, rtol=0)
