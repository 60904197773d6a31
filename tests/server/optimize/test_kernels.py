"""Each library's kernel against PyTorch's plain convolution."""

import copy
import weakref
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from roiserve.engines.factory import open_engine
from roiserve.models.backbones.resnet import StemPool
from roiserve.models.layers.conv import Conv, Int8Mode
from roiserve.optimize import nnpack, onednn, optimize_for_cpu
from roiserve.optimize.calibration import ActivationStatistics
from roiserve.optimize.int8 import (
    Int8Conv,
    QuantisedTensor,
    QuantParams,
    has_int8,
    quantise_weights,
)
from roiserve.optimize.operator_check import require_close
from roiserve.optimize.stem import SeparableStemPool
from roiserve.optimize.winograd import WinogradConv, has_winograd
from roiserve_ops.serving import winograd
from testing import seeded, source_models
from testing.environment import ON_X86

on_x86 = pytest.mark.skipif(not ON_X86, reason="needs an x86 CPU")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def maps(*shape):
    return torch.randn(*shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(1, 151, 53), (2, 100, 50), (1, 9, 7)])
def test_float_kernels_give_the_plain_answer_on_large_maps_and_small(shape):
    plain = nn.Sequential(Conv(256, 256, 3), Conv(256, 8, 3, relu=True), Conv(8, 3, 1))
    frozen, input = copy.deepcopy(plain), maps(shape[0], 256, *shape[1:])
    optimize_for_cpu(frozen)
    with patch.object(winograd, "convolve", wraps=winograd.convolve) as run:
        assert_close(frozen(input), plain(input), atol=2e-5, rtol=0)
    assert run.called == (ON_X86 and shape[1] >= 50)


@pytest.mark.parametrize("activation", [{}, {"relu": True}, {"relu": True, "negative_slope": 0.1}])
@pytest.mark.parametrize("residual_last", [False, True])
def test_a_residual_on_a_map_that_suits_winograd(activation, residual_last):
    plain = nn.Sequential(Conv(32, 64, 3, residual_last=residual_last, **activation))
    inputs = maps(2, 32, 70, 70), maps(2, 64, 70, 70)
    expected = plain[0](*inputs)
    optimize_for_cpu(plain)
    assert_close(plain[0](*inputs), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("activation", [{}, {"relu": True}, {"relu": True, "negative_slope": 0.1}])
@pytest.mark.parametrize("residual_last", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [1, 5])
def test_a_residual_in_either_layout_goes_with_any_activation(
    activation, residual_last, layout, side
):
    plain = nn.Sequential(Conv(16, 24, 1, residual_last=residual_last, **activation))
    inputs = [torch.randn(2, depth, side, side).to(memory_format=layout) for depth in (16, 24)]
    expected = plain[0](*inputs)
    optimize_for_cpu(plain)
    assert_close(plain[0](*inputs), expected)


PROBES = {
    "mkldnn._convolution_pointwise": onednn.has_onednn,
    "mkldnn._reorder_convolution_weight": onednn.has_onednn,
    "mkldnn._get_mkldnn_serialized_md": onednn.has_onednn,
    "mkldnn._is_mkldnn_bf16_supported": onednn.has_onednn_bfloat16,
    "onednn.qconv_prepack": has_int8,
    "onednn.qconv2d_pointwise": has_int8,
}


@pytest.fixture
def _probe_again():
    def forget():
        for probe in (
            *PROBES.values(),
            has_winograd,
            nnpack.has_nnpack,
            onednn.has_onednn_bfloat16,
        ):
            probe.cache_clear()

    forget()
    yield
    forget()


@on_x86
@pytest.mark.usefixtures("_probe_again", "seeded_hub")
@pytest.mark.parametrize("operator", PROBES)
def test_a_private_operator_that_has_changed_costs_only_speed(operator, model_folder, caplog):
    library, name = operator.split(".")
    assert hasattr(getattr(torch.ops, library), name)
    with patch.object(getattr(torch.ops, library), name, side_effect=TypeError("a new argument")):
        assert not PROBES[operator]()
        engine = open_engine(str(model_folder), "cpu")
        assert source_models.answers_of(engine, seeded.photo(128, 96))[0]
    assert "failed a check in torch" in caplog.text
    assert "a new argument" in caplog.text


@pytest.mark.parametrize(
    "answer",
    [torch.full((2,), 0.2), torch.full((2,), torch.nan), torch.zeros(1), torch.zeros(2).int()],
)
def test_a_probe_refuses_a_wrong_answer(answer):
    require_close(torch.full((2,), 0.05), torch.zeros(2), tolerance=0.1)
    with pytest.raises(ValueError, match=r"off by|it gave"):
        require_close(answer, torch.zeros(2), tolerance=0.1)


@on_x86
@pytest.mark.usefixtures("_probe_again")
def test_a_fast_path_that_gives_wrong_answers_is_not_used(caplog):
    plain, input = nn.Sequential(Conv(32, 32, 3)), maps(1, 32, 100, 100)
    expected, real = plain(input), winograd.convolve
    with patch.object(winograd, "convolve", lambda *given, **more: real(*given, **more) + 1):
        optimize_for_cpu(plain)
        assert_close(plain(input), expected, atol=2e-5, rtol=0)
    assert "not using Winograd" in caplog.text


@on_x86
@pytest.mark.usefixtures("_probe_again")
def test_the_probes_pass_here_and_leave_the_random_numbers_alone(caplog):
    state = torch.get_rng_state()
    assert all([onednn.has_onednn(), has_int8(), nnpack.has_nnpack()])
    onednn.has_onednn_bfloat16()
    assert not caplog.text
    assert torch.equal(torch.get_rng_state(), state)


def in_int8(conv, low=-4.0):
    limits = torch.tensor([low, 4.0]), torch.tensor([0.0 if conv.relu else -8.0, 8.0])
    return Int8Conv(conv, ActivationStatistics(*limits, torch.zeros(conv.in_channels)))


def as_floats(maps):
    if isinstance(maps, QuantisedTensor):
        return (maps.values.float() - maps.quantiser.zero_point) * maps.quantiser.scale
    return maps.clone()


@on_x86
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_greatest_inputs_do_not_saturate(kernel, stride, sign):
    conv = Conv(64, 32, kernel, stride, int8=Int8Mode.INPUT)
    conv.weight.uniform_(0.5, 1).mul_(sign)
    weights, steps = quantise_weights(conv.weight)
    input = torch.full((1, 64, 9, 9), 4.0)
    weights = weights * steps.view(-1, 1, 1, 1)
    expected = functional.conv2d(input, weights, conv.bias, stride, kernel // 2)
    assert_close(in_int8(conv, low=0.0)(input), expected, rtol=1e-5, atol=0)


@on_x86
@pytest.mark.parametrize("int8", [Int8Mode.INPUT, Int8Mode.INPUT_AND_OUTPUT])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("residual", ["none", "float", "like the output"])
def test_int8_is_within_its_rounding_of_the_plain_answer(int8, relu, residual):
    conv, input = Conv(32, 48, 3, relu=relu, int8=int8), maps(2, 32, 7, 9).clamp(-4, 4)
    added = [] if residual == "none" else [maps(2, 48, 7, 9)]
    if residual == "like the output" and int8 is Int8Mode.INPUT_AND_OUTPUT:
        added = [QuantParams(0.04, 120).quantise(added[0])]
    expected = conv(input, *map(as_floats, added))
    actual = in_int8(conv)(input, *added)
    assert isinstance(actual, QuantisedTensor) == (int8 is Int8Mode.INPUT_AND_OUTPUT)
    assert_close(as_floats(actual), expected, atol=0.08, rtol=0)


@on_x86
def test_the_bias_takes_back_what_rounding_the_weights_does_to_the_mean():
    conv, limits = Conv(64, 32, 1, int8=Int8Mode.INPUT), torch.tensor([0.0, 4.0])
    rounded = Int8Conv(conv, ActivationStatistics(limits, limits, torch.full((64,), 4.0)))
    input = torch.full((1, 64, 2, 2), 4.0)
    assert_close(rounded(input), conv(input), atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 8), (16, 16)])
def test_the_stems_pooling_is_exact(size):
    input = maps(2, 8, *size)
    assert torch.equal(SeparableStemPool()(input.clone()), StemPool()(input))


@on_x86
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_equal_layers_share_their_packed_weights_and_others_do_not(precision):
    first, input = Conv(32, 32, 1, int8=Int8Mode.INPUT), maps(1, 32, 8, 8).clamp(-4, 4)
    twin, other = copy.deepcopy(first), copy.deepcopy(first)
    twin.bias += 1
    other.weight[3, 5] += 0.2
    fast = [
        (onednn.OneDnnConv if precision == "fp32" else in_int8)(x) for x in (first, twin, other)
    ]
    assert fast[0]._packed_weights is fast[1]._packed_weights is not fast[2]._packed_weights
    for layer, plain in zip(fast, (first, twin, other), strict=True):
        assert_close(layer(input), plain(input), atol=0.08, rtol=0)
    packings = weakref.ref(fast[0]._packed_weights)
    del fast
    assert packings() is None


@on_x86
def test_a_mosaic_in_bands_gives_the_same_responses(monkeypatch):
    monkeypatch.setattr(nnpack, "_MAX_CELLS", 500)
    mosaic, bank = torch.randn(8, 61, 40), torch.randn(4, 8, 6, 5)
    assert nnpack.has_nnpack()
    assert_close(
        nnpack.NnpackFilters(bank)(mosaic), functional.conv2d(mosaic, bank), atol=1e-3, rtol=0
    )


@pytest.mark.skipif(not onednn.has_onednn(), reason="needs oneDNN")
@pytest.mark.parametrize("inputs", [1000, 2500])
@torch.no_grad()
def test_a_linear_layer_in_slices_gives_the_plain_answer(inputs):
    plain, rows = torch.nn.Linear(inputs, 48), torch.randn(37, inputs)
    torch.testing.assert_close(onednn.OneDnnLinear(plain)(rows), plain(rows), atol=1e-5, rtol=0)


@pytest.mark.skipif(not onednn.has_onednn(), reason="needs oneDNN")
@torch.no_grad()
def test_winograd_pads_an_odd_number_of_filters():
    plain, maps = Conv(32, 45, 3), torch.randn(1, 32, 120, 120)
    fast = WinogradConv(plain, onednn.OneDnnConv(plain))
    torch.testing.assert_close(fast(maps), plain(maps), atol=1e-4, rtol=0)
    assert "_filters" in vars(fast)
