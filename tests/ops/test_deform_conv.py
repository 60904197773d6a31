"""Deformable convolution, beside torchvision's in float64."""

import math

import pytest
import torch
import torchvision
from torch.nn import functional
from torch.testing import assert_close

from roiserve_ops import deform_conv2d
from testing.mock_cuda import counters
from testing.ops.deform_conv_cases import SHAPES, arguments_of, with_tensors

LAYOUTS = [torch.contiguous_format, torch.channels_last]


def by_torchvision(arguments):
    return torchvision.ops.deform_conv2d(**with_tensors(arguments, torch.Tensor.double)).float()


def in_layout(tensor, layout):
    return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_torchvision(device, shape, layout):
    arguments = arguments_of(shape)
    output = deform_conv2d(**with_tensors(arguments, lambda x: in_layout(x.to(device), layout)))
    assert output.is_contiguous(memory_format=layout)
    assert_close(output.cpu(), by_torchvision(arguments))


def test_tensors_need_not_share_a_layout_or_be_dense(default_device):
    """Version 2 predicts the offset and the mask as slices of one tensor."""
    arguments = arguments_of("modulated")
    both = in_layout(torch.cat([arguments["offset"], arguments["mask"]], 1), torch.channels_last)
    offset, mask = both.to(default_device).split([18, 9], dim=1)
    moved = with_tensors(arguments, lambda x: x.to(default_device))
    moved |= {"offset": offset, "mask": mask}
    for name in ("input", "weight"):
        output = deform_conv2d(**moved | {name: in_layout(moved[name], torch.channels_last)})
        assert_close(output.cpu(), by_torchvision(arguments))


def test_zero_offsets_give_a_plain_convolution(default_device):
    arguments = arguments_of("plain")
    arguments["offset"].zero_()
    expected = functional.conv2d(arguments["input"], arguments["weight"], padding=1)
    output = deform_conv2d(**with_tensors(arguments, lambda x: x.to(default_device)))
    assert_close(output.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_that_are_not_finite_or_far_away_read_zero(device, axis, dtype):
    moves = [math.nan, math.inf, -math.inf, 3e38, -3e38, 3e9, -3e9, 0]
    offset = torch.zeros(1, 2, 1, len(moves), dtype=dtype, device=device)
    offset[0, axis, 0] = torch.tensor(moves)
    ones = offset.new_ones(1, 40, 1, len(moves))
    assert deform_conv2d(ones, offset, ones[..., :1]).flatten().tolist() == [0] * 7 + [40]


def test_a_cell_off_the_map_takes_no_value_from_another(device):
    maps = torch.tensor([[math.nan, math.nan], [math.nan, 8]], device=device)[None, None]
    output = deform_conv2d(maps, maps.new_full((1, 2, 2, 2), 0.5), maps.new_ones(1, 1, 1, 1))
    assert output[0, 0, 1, 1] == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_result(default_device, dtype):
    halves = with_tensors(arguments_of("modulated"), lambda x: x.to(default_device, dtype))
    widened = deform_conv2d(**with_tensors(halves, torch.Tensor.float))
    assert torch.equal(deform_conv2d(**halves), widened.to(dtype))


def test_no_images(default_device):
    arguments = with_tensors(arguments_of("plain"), lambda x: x.to(default_device))
    arguments |= {name: arguments[name][:0] for name in ("input", "offset")}
    assert deform_conv2d(**arguments).shape == (0, 16, 7, 9)


def test_results_are_the_same_at_any_thread_count():
    arguments, threads, outputs = arguments_of("many_cells"), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            outputs.append(deform_conv2d(**arguments))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_gradients_are_torchvisions():
    arguments = with_tensors(arguments_of("modulated"), torch.Tensor.requires_grad_)
    leaves = [arguments[name] for name in ("input", "offset", "weight", "bias", "mask")]
    ours, theirs = (
        torch.autograd.grad(convolve(**arguments).square().sum(), leaves)
        for convolve in (deform_conv2d, torchvision.ops.deform_conv2d)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.zeros(16, 7, 9)}, r"input must have shape \[N, C, H, W\]"),
        ({"input": torch.zeros(2, 16, 0, 9)}, "input must have channels, rows and columns"),
        ({"input": torch.zeros(2, 16, 7, 9).long()}, "input must have a floating-point dtype"),
        ({"weight": torch.zeros(16, 5, 3, 3)}, "must divide the 16 input channels"),
        ({"weight": torch.zeros(3, 8, 3, 3)}, "and its own outputs, into equal groups"),
        ({"weight": torch.zeros(16, 16, 3, 3, device="meta")}, "weight is on meta"),
        ({"bias": torch.zeros(15)}, r"bias must have shape \[16\]"),
        ({"offset": torch.zeros(2, 18, 7, 8)}, r"offset must have shape \[2, channels, 7, 9\]"),
        ({"offset": torch.zeros(2, 27, 7, 9)}, "offset has 27 channels, but needs 18"),
        ({"offset": torch.zeros(2, 54, 7, 9)}, "groups must divide the 16 input channels"),
        ({"mask": torch.zeros(2, 18, 7, 9)}, r"mask must have shape \[2, 9, 7, 9\]"),
        ({"stride": 0}, "stride must be from 1"),
        ({"padding": (1, -1)}, "padding must be from 0"),
        ({"dilation": (1, 1, 1)}, "dilation must be one whole number"),
        ({"dilation": 5}, "input is smaller than the kernel"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        deform_conv2d(**arguments_of("plain") | change)


@pytest.mark.slow
@pytest.mark.mock_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_cuda_graph_captures_torchvisions_kernel(dtype):
    arguments = with_tensors(
        arguments_of("grouped"), lambda x: in_layout(x.to("cuda", dtype), torch.channels_last)
    )
    graph = torch.cuda.CUDAGraph()
    deform_conv2d(**arguments)
    with torch.cuda.graph(graph):
        output = deform_conv2d(**arguments)
    with counters.counting() as counts:
        graph.replay()
    assert counts.gemm_flops == 2 * output.numel() * arguments["weight"][0].numel()
    assert output.dtype == dtype
    assert output.is_contiguous(memory_format=torch.channels_last)
