"""Which of an exported detector's nodes ONNX Runtime gives to its CUDA provider."""

import platform

import onnx
import pytest

import roiserve_ort
from testing.ops.ort_sessions import CPU, CUDA, needs_cuda_provider, nodes_by_provider, open_session
from testing.server_process import roiserve_here


def nodes_that_read_values(graph):
    """The names of the nodes that depend on the inputs' values, and not just on their shapes."""
    tensors, names = {port.name for port in graph.input}, set()
    for node in graph.node:
        if node.op_type != "Shape" and tensors.intersection(node.input):
            tensors.update(node.output)
            names.add(node.name)
    return names


# Elsewhere there is no onnxruntime-gpu, and so nothing to test.
__test__ = platform.machine() == "x86_64"


@needs_cuda_provider
@pytest.mark.mock_cuda
@pytest.mark.usefixtures("seeded_hub")
def test_only_shape_arithmetic_falls_to_the_cpu(model_folder, tmp_path):
    roiserve_here("export", model_folder, "--out", tmp_path / "exported")
    model = tmp_path / "exported" / "model.onnx"
    nodes = nodes_by_provider(open_session(model, roiserve_ort.library_path(), CUDA))
    on_cuda, on_cpu = nodes[CUDA], nodes[CPU]
    assert {"Conv", "propose", "ps_roi_align", "select_boxes"} <= set(on_cuda.values())
    graph = onnx.load(model).graph
    shape_arithmetic = {node.name for node in graph.node} - nodes_that_read_values(graph)
    assert set(on_cpu) <= shape_arithmetic
