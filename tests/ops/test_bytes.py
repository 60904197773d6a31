"""The kernels of a model in 8 bits, against the same steps in floats."""

import pytest
import torch
from torch.nn import functional

import roiserve_ops
from roiserve_ops.serving import quantised, winograd_int8
from testing.ops.references import random_boxes


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 5, 7, 3), (1, 64, 30, 41)])
def test_quantising_rounds_and_clamps(shape, cpu_device):
    maps = 4 * torch.randn(shape)
    exact = (maps.double() / 0.05 + 100).clamp(0, 255)
    assert (quantised.quantise(maps, (0.05, 100)) - exact).abs().max() <= 0.5001
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf]).view(1, 3, 1, 1)
    assert quantised.quantise(odd, (0.05, 100)).flatten().tolist() == [0, 255, 0]


@pytest.mark.parametrize("channels", [3, 64, 150])
@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(2, False), (0, True)])
def test_pooling_bytes_is_pooling_their_values(channels, sampling_ratio, aligned, cpu_device):
    levels = [torch.randint(256, (2, channels, side, side + 3)).byte() for side in (24, 12, 6)]
    boxes = torch.cat([torch.randint(2, (40, 1)), 2 * random_boxes(40) - 20], dim=1).float()
    boxes[0, 0], boxes[1, 3] = 5, torch.nan
    settings = (boxes, 7, [1 / 4, 1 / 8, 1 / 16], sampling_ratio, aligned, 56.0, 3)
    values = [(level.float() - 120) * 0.1 for level in levels]
    exact = (roiserve_ops.pyramid_roi_align(values, *settings) / 0.07 + 90).clamp(0, 255)
    pooled = quantised.pyramid_roi_align(
        levels, *settings, input_qparams=(0.1, 120), output_qparams=(0.07, 90)
    )
    assert (pooled - exact).abs().max() <= 0.501
    assert (pooled[:2] == 90).all()


def convolved(input, weight, bias, relu, input_qparams, output_qparams):
    values = (input.double() - input_qparams[1]) * input_qparams[0]
    sums = functional.conv2d(values, weight.double(), bias.double(), padding=1)
    exact = ((sums.relu() if relu else sums) / output_qparams[0] + output_qparams[1]).clamp(0, 255)
    filters = winograd_int8.transform_filters(weight)
    ours = winograd_int8.convolve(
        input, filters, bias, relu, input_qparams=input_qparams, output_qparams=output_qparams
    )
    return ours, exact


@pytest.mark.parametrize("shape", [(1, 32, 1, 1), (3, 64, 7, 14), (1, 256, 33, 41)])
@pytest.mark.parametrize(("relu", "zero_point"), [(False, 0), (True, 131)])
def test_winograds_convolution_of_bytes_is_within_a_step(shape, relu, zero_point, cpu_device):
    input, weight = torch.randint(256, shape).byte(), torch.randn(64, shape[1], 3, 3)
    weight *= (9 * shape[1]) ** -0.5
    ours, exact = convolved(input, weight, torch.randn(64), relu, (0.01, zero_point), (0.04, 100))
    assert exact.std() > 10
    assert (ours - exact).abs().max() < 1.5
    assert (ours - exact).std() < 0.35  # rounding the result alone gives 0.29


def test_the_worst_input_at_each_point_overflows_nothing(cpu_device):
    one_axis = torch.tensor(winograd_int8._INPUT_TRANSFORM)
    signs = torch.kron(one_axis, one_axis).view(36, 1, 6, 6)
    patches = torch.cat([signs > 0, signs < 0]).byte() * 255
    input = functional.pad(patches, (3, 0, 3, 0)).expand(-1, 256, -1, -1)  # on the second tile
    weight = torch.randn(32, 1, 3, 3).expand(-1, 256, -1, -1) / 256
    for zero_point in (0, 255):
        ours, exact = convolved(
            input, weight, torch.zeros(32), False, (1 / 255, zero_point), (0.1, 128)
        )
        assert (ours - exact).abs().max() < 1.5
