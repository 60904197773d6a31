"""The custom-operator library, on graphs of one node that are written by hand."""

import ctypes
import math
import platform

import onnxruntime
import pytest
import torch
import torchvision
from onnx import helper
from torch.testing import assert_close

from testing.environment import SANITIZED
from testing.ops.calls import SETTINGS, operator, tensors_of
from testing.ops.deform_conv_cases import arguments_of
from testing.ops.ort_sessions import CPU, CUDA, needs_cuda_provider, nodes_by_provider, open_session

if not SANITIZED:
    CUDA_HOSTS = [pytest.param("cuda", marks=pytest.mark.gpu)]
elif platform.machine() == "x86_64":
    # The emulated kernels run on the host, so they need memory that it can read.
    OVER_MOCK = [needs_cuda_provider, pytest.mark.mock_cuda(real_memory=True)]
    CUDA_HOSTS = [pytest.param(host, marks=OVER_MOCK) for host in ("mock", "mock_without_arena")]
else:
    CUDA_HOSTS = []  # onnxruntime-gpu is installed on x86-64 only
every_host = pytest.mark.parametrize("host", ["cpu", *CUDA_HOSTS])


def one_block_per_buffer():
    """Options that replace the arena, so that ASan knows the bounds of each tensor and buffer."""
    mock = ctypes.CDLL(None)
    functions = {
        "gpu_external_alloc": mock.mock_cuda_allocate,
        "gpu_external_free": mock.mock_cuda_release,
    }
    return {
        key: str(ctypes.cast(function, ctypes.c_void_p).value)
        for key, function in functions.items()
    }


def assert_no_leak(session, feeds):
    heap_bytes = ctypes.CDLL(None)["__sanitizer_get_current_allocated_bytes"]
    heap_bytes.restype = ctypes.c_size_t
    session.run(None, feeds)  # the second run makes ONNX Runtime's plan for memory
    before = heap_bytes()
    session.run(None, feeds)
    leaked = heap_bytes() - before
    assert leaked <= 0, f"a run leaked {leaked} bytes"


@pytest.fixture
def run_node(host, ort_library):
    """Runs one node on `host`. `outputs` are examples, which give the results' types."""
    if host == "cuda" and CUDA not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")

    provider, is_mock = CPU if host == "cpu" else CUDA, host.startswith("mock")
    options = one_block_per_buffer() if host == "mock_without_arena" else {}

    def run_node(name, inputs, attributes, outputs):
        model, feeds = model_and_feeds(name, inputs, attributes, outputs)
        session = open_session(model, ort_library, provider, options, threads=1 if is_mock else 3)
        assert list(nodes_by_provider(session)) == [provider]
        results = session.run(None, feeds)
        if is_mock:
            assert_no_leak(session, feeds)
        return [torch.from_numpy(result) for result in results]

    return run_node


def as_node(name, tensors):
    """The node's name, and its inputs."""
    if name.endswith("pyramid_roi_align"):
        return name, [*tensors[1:], *tensors[0]]
    if name == "select_from_grids":
        return name, [*tensors[:2], *tensors[2]]
    return name.removeprefix("batched_"), tensors


def expected_of(name, tensors):
    results = operator(name)(*tensors, **SETTINGS[name])
    if name.endswith("nms"):
        results = torch.nn.functional.pad(results, (0, len(tensors[0]) - len(results)), value=-1)
    return [results] if torch.is_tensor(results) else list(results)


def model_and_feeds(name, inputs, attributes, outputs):
    def declare(label, tensor):
        kind = helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
        return helper.make_tensor_value_info(label, kind, None)

    ins = {f"in{i}": tensor for i, tensor in enumerate(inputs)}
    outs = {f"out{i}": tensor for i, tensor in enumerate(outputs)}
    node = helper.make_node(name, ins, outs, domain="roiserve", **attributes)
    ports = ([declare(*item) for item in group.items()] for group in (ins, outs))
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("roiserve", 1)]
    graph = helper.make_graph([node], "test", *ports)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    feeds = {label: tensor.contiguous().numpy() for label, tensor in ins.items()}
    return model.SerializeToString(), feeds


@every_host
@pytest.mark.parametrize("name", SETTINGS)
def test_each_provider_gives_pytorchs_results_on_the_cpu(run_node, host, name):
    tensors = tensors_of(name)
    spoilt = tensors[2][1] if name == "select_from_grids" else tensors[1]
    spoilt.view(-1)[[5, 13]] = torch.tensor([math.nan, math.inf])
    expected = expected_of(name, tensors)
    actual = run_node(*as_node(name, tensors), SETTINGS[name], expected)
    tolerances = {"rtol": 0, "atol": 0} if host == "cpu" else {}
    assert_close(actual, expected, **tolerances)


@every_host
@pytest.mark.parametrize("shape", ["groups_that_straddle", "uneven"])
def test_deformable_convolution_matches_torchvision(run_node, shape):
    arguments = arguments_of(shape)
    expected = [torchvision.ops.deform_conv2d(**arguments)]
    tensors = [arguments.pop(name) for name in ("input", "offset", "weight", "bias", "mask")]
    assert_close(run_node("deform_conv2d", tensors, arguments, expected), expected)


@pytest.mark.parametrize("host", ["cpu"])
def test_selection_nests_loops_on_the_sessions_threads(run_node):
    """Images, labels and chunks of candidates are each a parallel loop."""
    boxes, scores, labels = (
        torch.cat([tensor] * 40, dim=1) for tensor in tensors_of("select_boxes")
    )
    tensors = [boxes + torch.randn_like(boxes) * 9, scores, labels]
    settings = SETTINGS["select_boxes"] | {"pre_nms_top_n": 2000, "post_nms_top_n": 900}
    expected = list(operator("select_boxes")(*tensors, **settings))
    assert_close(run_node("select_boxes", tensors, settings, expected), expected)


@every_host
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("roi_align", {0: torch.zeros(2, 3, 4)}, r"input must have shape \[N, C, H, W\], not \[2,"),
        ("roi_align", {0: torch.zeros(2, 3, 0, 4)}, "input must have channels, rows and columns"),
        ("roi_align", {0: torch.zeros(2, 3, 4, 4).double()}, "double.*in0"),
        ("roi_align", {1: torch.zeros(9, 4)}, r"boxes must have shape \[K, 5\], not \[9, 4\]"),
        ("roi_align", {"sampling_ratio": 5000}, "sampling_ratio must be from"),
        ("roi_align", {"spatial_scale": 1}, "needs the attribute spatial_scale, of type float"),
        ("roi_align", {"aligned": None}, "needs the attribute aligned"),
        ("roi_pool", {"output_size": [2, 0]}, "output_size must be from 1 to 16384, not 0"),
        ("roi_pool", {"output_size": [2]}, r"output_size must be \[height, width\]"),
        ("roi_pool", {"spatial_scale": math.nan}, "spatial_scale must be a number"),
        ("roi_align_grid", {"output_size": [1, 3], "average": 0}, "output_size must be from 2"),
        ("ps_roi_pool", {"group_size": [5, 1]}, "input has 12 channels"),
        ("pyramid_roi_align", {2: torch.zeros(2, 5, 4, 4)}, r"inputs\[1\] must have shape \[2, 12"),
        ("pyramid_roi_align", {"spatial_scales": [0.5]}, "one tensor for each of spatial_scales"),
        ("pyramid_roi_align", {"spatial_scales": [0.1, 0.2]}, "spatial_scales must .* fall"),
        ("deform_ps_roi_pool", {2: torch.zeros(8, 2, 2, 2)}, r"offset must have shape \[9,"),
        ("deform_ps_roi_pool", {2: torch.zeros(9, 8, 2, 2)}, "offset must have 2 channels for"),
        ("deform_ps_roi_pool", {2: torch.zeros(9, 2, 0, 2)}, "offset must have 1 to"),
        ("deform_pyramid_roi_align", {1: torch.zeros(9, 2, 1, 1)}, r"offset .* \[9, 2, 2, 3\]"),
        ("deform_conv2d", {0: torch.zeros(2, 12, 7, 2)}, "input is smaller than the kernel"),
        ("deform_conv2d", {1: torch.zeros(2, 24, 4, 5)}, r"offset .* \[2, channels, 4, 6\]"),
        ("deform_conv2d", {1: torch.zeros(2, 60, 4, 6)}, "offset must have 12 channels for each"),
        ("deform_conv2d", {2: torch.zeros(6, 5, 3, 2)}, "weight must divide the 12 input channels"),
        ("deform_conv2d", {3: torch.zeros(5)}, r"bias must have shape \[6\]"),
        ("deform_conv2d", {4: torch.zeros(2, 6, 4, 6)}, r"mask must have shape \[2, 12, 4, 6\]"),
        ("soft_select_boxes", {"sigma": -1.0}, "sigma must be at least 0"),
        ("batched_nms", {2: torch.zeros(3).long()}, r"nms: idxs must have shape \[50\]"),
        ("select_boxes", {1: torch.zeros(2, 9)}, r"scores must have shape \[2, 50\]"),
        ("propose", {3: torch.zeros(1, 2)}, r"image_sizes must have shape \[2, 2\]"),
        ("propose", {"post_nms_top_n": 0}, "post_nms_top_n must be from 1"),
    ],
)
def test_bad_arguments_are_named(run_node, name, change, message):
    tensors = tensors_of(name)
    node, inputs = as_node(name, tensors)
    inputs = [change.get(index, tensor) for index, tensor in enumerate(inputs)]
    attributes = {key: change.get(key, value) for key, value in SETTINGS[name].items()}
    with pytest.raises(Exception, match=message):
        run_node(node, inputs, attributes, expected_of(name, tensors))
