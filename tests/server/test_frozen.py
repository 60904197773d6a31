"""Each library's kernel against PyTorch's plain convolution."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from roiserve.models.calibration import Statistics
from roiserve.models.frozen import freeze, has_onednn
from roiserve.models.frozen.int8 import Grid, Int8Conv, Rounded, rounded_weights
from roiserve.models.layers import Conv, Int8

on_x86 = pytest.mark.skipif(not has_onednn(), reason="needs an x86 CPU")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def maps(*shape):
    return torch.randn(*shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(1, 51, 53), (2, 50, 50), (2, 9, 7)])
def test_float_kernels_give_the_plain_answer_on_large_maps_and_small(shape):
    plain = nn.Sequential(Conv(256, 256, 3), Conv(256, 8, 3, relu=True), Conv(8, 3, 1))
    frozen, input = copy.deepcopy(plain), maps(shape[0], 256, *shape[1:])
    freeze(frozen, torch.device("cpu"), torch.float32)
    with patch("torch._nnpack_spatial_convolution", wraps=torch._nnpack_spatial_convolution) as run:
        assert_close(frozen(input), plain(input), atol=2e-5, rtol=0)
    assert run.called == (has_onednn() and shape[1] >= 50)


@pytest.mark.parametrize("activation", [{}, {"relu": True}, {"relu": True, "leak": 0.1}])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [1, 5])
def test_a_residual_in_either_layout_goes_with_any_activation(activation, layout, side):
    plain = nn.Sequential(Conv(16, 24, 1, **activation))
    inputs = [torch.randn(2, depth, side, side).to(memory_format=layout) for depth in (16, 24)]
    expected = plain[0](*inputs)
    freeze(plain, torch.device("cpu"), torch.float32)
    assert_close(plain[0](*inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("with_residual", [False, True])
def test_cudnns_fused_kernel_gives_the_plain_answer(with_residual, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    plain = nn.Sequential(Conv(16, 24, 3, 2, relu=True))
    inputs = [maps(2, 16, 9, 11), maps(2, 24, 5, 6)][: 1 + with_residual]
    expected = plain[0](*inputs)
    freeze(plain, torch.device("cuda"), torch.float32, cudnn_fusion=True)
    assert_close(plain[0](*(one.cuda() for one in inputs)).cpu(), expected, atol=1e-4, rtol=0)


def in_int8(conv, low=-4.0):
    limits = torch.tensor([low, 4.0]), torch.tensor([0.0 if conv.relu else -8.0, 8.0])
    return Int8Conv(conv, Statistics(*limits, torch.zeros(conv.in_channels)))


def as_floats(maps):
    if isinstance(maps, Rounded):
        return (maps.values.float() - maps.grid.zero) * maps.grid.step
    return maps.clone()


@on_x86
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_greatest_inputs_do_not_saturate(kernel, stride, sign):
    conv = Conv(64, 32, kernel, stride, int8=Int8.INPUT)
    conv.weight.uniform_(0.5, 1).mul_(sign)
    weights, steps = rounded_weights(conv.weight)
    input = torch.full((1, 64, 9, 9), 4.0)
    weights = weights * steps.view(-1, 1, 1, 1)
    expected = functional.conv2d(input, weights, conv.bias, stride, kernel // 2)
    assert_close(in_int8(conv, low=0.0)(input), expected, rtol=1e-5, atol=0)


@on_x86
@pytest.mark.parametrize("int8", [Int8.INPUT, Int8.BOTH])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("residual", ["none", "float", "like the output"])
def test_int8_is_within_its_rounding_of_the_plain_answer(int8, relu, residual):
    conv, input = Conv(32, 48, 3, relu=relu, int8=int8), maps(2, 32, 7, 9).clamp(-4, 4)
    added = [] if residual == "none" else [maps(2, 48, 7, 9)]
    if residual == "like the output" and int8 is Int8.BOTH:
        added = [Grid(0.04, 120).rounded(added[0])]
    expected = conv(input, *map(as_floats, added))
    actual = in_int8(conv)(input, *added)
    assert isinstance(actual, Rounded) == (int8 is Int8.BOTH)
    assert_close(as_floats(actual), expected, atol=0.08, rtol=0)


@on_x86
def test_the_bias_takes_back_what_rounding_the_weights_does_to_the_mean():
    conv, limits = Conv(64, 32, 1, int8=Int8.INPUT), torch.tensor([0.0, 4.0])
    rounded = Int8Conv(conv, Statistics(limits, limits, torch.full((64,), 4.0)))
    input = torch.full((1, 64, 2, 2), 4.0)
    assert_close(rounded(input), conv(input), atol=1e-5, rtol=0)
