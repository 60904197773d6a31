"""PyTorch, torchvision and ONNX Runtime over the mock, with the counts worked out by hand."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import roiserve_ops
import roiserve_ort
from testing.mock_cuda.counters import counting, snapshot
from testing.mock_cuda.plugin import environment_or_skip
from testing.ops.ort_sessions import CUDA, needs_cuda_provider, open_session

over_mock = pytest.mark.mock_cuda(gpus=2, mebibytes=1000)
breaks_rules = pytest.mark.mock_cuda(gpus=2, mebibytes=1000, allow_violations=True)
MIB = 1 << 20


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


@contextmanager
def on_a_new_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def captured(function):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        function()
    finally:
        graph.capture_end()
    return graph


def fused_convolution(images, weights, bias):
    return torch.cudnn_convolution_relu(images, weights, bias, (1, 1), (0, 0), (1, 1), 1)


# The function, its arguments' shapes, and its multiply-adds: outputs times the terms of each.
CONVOLUTIONS = {
    "plain": (torch.conv2d, [(2, 8, 9, 11), (16, 8, 3, 3)], (2 * 16 * 7 * 9) * (8 * 3 * 3)),
    "strided in groups": (
        lambda images, weights: torch.conv2d(images, weights, stride=2, padding=1, groups=4),
        [(2, 8, 9, 11), (16, 2, 3, 3)],
        (2 * 16 * 5 * 6) * (2 * 3 * 3),
    ),
    "fused": (fused_convolution, [(3, 8, 9, 9), (16, 8, 1, 1), (16,)], (3 * 16 * 9 * 9) * 8),
    "transposed": (  # here each input is spread over 4 channels and 2 by 2 cells
        lambda images, weights: torch.conv_transpose2d(images, weights, stride=2),
        [(2, 8, 5, 7), (8, 4, 2, 2)],
        (2 * 8 * 5 * 7) * (4 * 2 * 2),
    ),
}
PRODUCTS = {
    "plain": (torch.mm, [(8, 24), (24, 40)], (8 * 40) * 24),
    "with a bias": (functional.linear, [(8, 24), (40, 24), (40,)], (8 * 40) * 24),
    "batched": (torch.bmm, [(5, 8, 24), (5, 24, 40)], (5 * 8 * 40) * 24),
    "with a vector": (torch.mv, [(8, 24), (24,)], 8 * 24),
}


@pytest.mark.slow
@over_mock
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("field", "case"),
    [
        *(pytest.param("convolution_flops", case, id=name) for name, case in CONVOLUTIONS.items()),
        *(pytest.param("gemm_flops", case, id=f"{name} GEMM") for name, case in PRODUCTS.items()),
    ],
)
def test_flops_are_counted_alike_eagerly_and_in_a_replay(field, case, dtype):
    function, shapes, multiply_adds = case
    arguments = [empty(*shape, dtype=dtype) for shape in shapes]
    with on_a_new_stream():
        with counting() as eager:
            function(*arguments)
        with counting() as capture:
            graph = captured(lambda: function(*arguments))
        with counting() as replays:
            graph.replay()
            graph.replay()
    assert getattr(eager, field) == eager.flops == 2 * multiply_adds
    assert (capture.flops, capture.captures, capture.graphs) == (0, 1, 1)
    assert getattr(replays, field) == replays.flops == 2 * eager.flops
    assert (replays.replays, replays.launches) == (2, 0)
    assert replays.kernels == eager.kernels + eager.kernels


@over_mock
def test_cudnn_plans_once_for_each_shape():
    with counting() as counts:
        for side in (20, 21, 20):
            torch.conv2d(empty(1, 4, side, side), empty(4, 4, 3, 3))
    assert counts.cudnn_plans == 2
    assert counts.launches == counts.kernels["cuDNN"] == 3


@over_mock
def test_copies_and_waits_are_counted():
    host = torch.ones(100).pin_memory()
    with counting() as counts:
        device = host.to("cuda", non_blocking=True)
        device.clone().add_(1)
        assert not device[:10].cpu().any()
        waiter = threading.Thread(target=torch.cuda.synchronize)
        waiter.start()
        waiter.join()
    assert (counts.launches, counts.copies, counts.pageable_copies) == (1, 3, 1)
    assert (counts.uploaded_bytes, counts.downloaded_bytes) == (400, 40)
    assert (counts.synchronisations, counts.thread_synchronisations) == (2, 1)


@over_mock
def test_pytorch_runs_out_of_memory_on_one_device_only():
    torch.cuda.empty_cache()
    before = snapshot().device_bytes
    with counting() as outer:
        held = empty(600 * MIB, dtype=torch.uint8)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(held)
        torch.empty_like(held, device="cuda:1")
        del held
        torch.cuda.empty_cache()
        with counting() as inner:
            pass
    assert outer.peak_device_bytes == [size + 600 * MIB for size in before]
    assert inner.peak_device_bytes == before


@over_mock
def test_our_kernels_are_launched_through_the_mock():
    with counting() as counts:
        roiserve_ops.roi_align(empty(1, 8, 9, 9), empty(3, 5), 2)
    assert any("roiserve" in name for name in counts.kernels)


@breaks_rules
def test_a_replay_notices_freed_weights_of_a_convolution():
    images, weights = empty(1, 1024, 3, 3), [empty(1024, 1024, 3, 3)]  # with a block of their own
    with on_a_new_stream(), counting() as counts:
        torch.conv2d(images, *weights)
        graph = captured(lambda: torch.conv2d(images, *weights))
        graph.replay()
        weights.clear()
        torch.cuda.empty_cache()
        graph.replay()
    assert counts.violations == ["cuDNN uses a freed tensor"]


@breaks_rules
def test_a_replay_notices_a_freed_workspace_of_cublas():
    matrix = empty(8, 8)
    with on_a_new_stream(), counting() as counts:
        matrix @ matrix
        graph = captured(lambda: matrix @ matrix)
        graph.replay()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        graph.replay()
    assert counts.violations == ["cuBLAS uses a freed workspace"]


def jpeg(width, height, mode="RGB", **options):
    Image.new(mode, (width, height)).save(file := BytesIO(), "JPEG", **options)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


@over_mock
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nvjpeg_reads_each_files_size():
    from torchvision.io import ImageReadMode, decode_jpeg

    files = [jpeg(301, 17), jpeg(8, 500, progressive=True, subsampling=0), jpeg(33, 44, "L")]
    with counting() as counts:
        images = decode_jpeg(files, ImageReadMode.RGB, "cuda")
    assert [image.shape for image in images] == [(3, 17, 301), (3, 500, 8), (3, 44, 33)]
    assert counts.kernels["nvJPEG"] == counts.copies == 3
    with pytest.raises(RuntimeError):
        decode_jpeg(files[0][:100], device="cuda")


def convolution_in_onnx():
    from onnx import TensorProto, helper, numpy_helper

    images, maps = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    weights = numpy_helper.from_array(np.ones((16, 8, 3, 3), np.float32), "w")
    node = helper.make_node("Conv", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "test", [images], [maps], [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return model.SerializeToString()


@over_mock
@needs_cuda_provider
def test_onnx_runtime_shares_the_mock_with_pytorch():
    session = open_session(convolution_in_onnx(), roiserve_ort.library_path(), CUDA)
    with counting() as counts:
        (maps,) = session.run(None, {"x": np.ones((2, 8, 9, 11), np.float32)})
    assert maps.shape == (2, 16, 7, 9)
    assert not maps.any()
    assert counts.convolution_flops == 2 * CONVOLUTIONS["plain"][2]


@needs_cuda_provider
def test_onnx_runtime_needs_no_pytorch_and_only_its_device_gets_a_context():
    program = """
import sys, onnxruntime
from testing.mock_cuda.counters import snapshot
print(snapshot().contexts)
providers = [("CUDAExecutionProvider", {"device_id": 1})]
onnxruntime.InferenceSession(sys.stdin.buffer.read(), providers=providers, enable_fallback=False)
print(snapshot().contexts, "torch" in sys.modules)
"""
    variables = os.environ | environment_or_skip(gpus=2)
    command = [sys.executable, "-P", "-c", program]
    output = subprocess.check_output(command, input=convolution_in_onnx(), env=variables)
    assert output.decode().splitlines() == ["set()", "{1} False"]


@breaks_rules
def test_pytorch_fails_a_capture_that_reads_a_value():
    """Keep this last, since PyTorch's state is unsound after a failed capture."""
    values = empty(8)
    with on_a_new_stream(), counting() as counts, pytest.raises(RuntimeError, match="capture"):
        captured(lambda: values.sum().item())
    assert len(counts.violations) == 1
