"""Exported models, and the ONNX Runtime engine beside the PyTorch one."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import constants
from PIL import Image
from torch import nn
from torchvision.models.detection import faster_rcnn, rpn

from roiserve import import_torchvision
from roiserve.core.errors import ModelError
from roiserve.engines import onnx_runtime
from roiserve.engines.factory import open_engine
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode
from roiserve.store.folder import open_folder
from roiserve.training.recipe import apply_options
from testing import exports, seeded, source_models
from testing.environment import ON_X86
from testing.mock_cuda.counters import violations_in
from testing.mock_cuda.plugin import environment_or_skip
from testing.ops.ort_sessions import CPU, CUDA, needs_cuda_provider
from testing.server_process import assert_same_detections, roiserve_here
from testing.server_thread import scene
from testing.source_models import answers_of, assert_agree

pytestmark = [pytest.mark.usefixtures("seeded_hub"), pytest.mark.slow]


@cache
def export(folder):
    roiserve_here("export", folder, "--out", folder.with_name("exported"))
    return folder.with_name("exported")


@pytest.fixture
def exported(model_folder):
    return export(model_folder)


def assert_engines_agree(folder, device="cpu"):
    by_torch = open_engine(str(folder), "cpu", PlanOptions("torch", "fp32"))
    by_onnx = open_engine(str(folder), device, PlanOptions("onnxruntime", "fp32"))
    wide = [source_models.photo(120 + extra, 180 + extra) for extra in range(3)]
    tall = [image.transpose(Image.Transpose.TRANSPOSE) for image in wide]
    for images in (wide, tall):
        alone = [answers_of(by_torch, image)[0] for image in images]
        answers = answers_of(by_onnx, *images) + answers_of(by_torch, *images)
        answers += answers_of(by_onnx, images[0])
        for actual, expected in zip(answers, alone * 3, strict=False):
            assert_agree(actual, expected, by_torch.spec, at_least=5)
    blank = [answers_of(engine, Image.new("RGB", (180, 60)))[0] for engine in (by_onnx, by_torch)]
    assert_agree(*blank, by_torch.spec, at_least=1)
    return by_torch, by_onnx


def test_rfcn(exported):
    assert_engines_agree(exported)
    graph = onnx.load(exported / "model.onnx").graph
    assert [port.name for port in graph.input] == ["pixels", "sizes", "wanted"]
    assert [port.name for port in graph.output] == ["boxes", "scores", "labels", "counts"]
    ours = {node.op_type for node in graph.node if node.domain == "roiserve"}
    assert ours == {"propose", "ps_roi_align", "select_boxes"}


def test_the_graph_filters_by_class_as_pytorch_does(exported, spec):
    image = decode(seeded.encode(seeded.photo(128, 96)), spec.preprocessing.sizing)
    batch = [replace(image, class_mask=np.array([False, True, False])), image]
    by_onnx, by_torch = (
        open_engine(str(exported), "cpu", PlanOptions(engine, "fp32")).run(batch).instances
        for engine in ("onnxruntime", "torch")
    )
    assert {one.label for one in by_onnx[0]} == {"green"}
    for ours, theirs in zip(by_onnx, by_torch, strict=True):
        assert_agree(ours, theirs, spec, at_least=5)


@pytest.mark.gpu
def test_the_cuda_provider(exported):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    assert_engines_agree(exported, "cuda")


def test_faster_rcnn_is_exported_on_the_way(folder_of, monkeypatch):
    exports.export_in_this_process(monkeypatch)
    assert_engines_agree(folder_of("faster-rcnn"))


def test_deformable_rfcn_with_a_light_mask_head(spec, tmp_path):
    spec = apply_options(seeded.small_spec(spec.backbone, family="deformable-rfcn"), masks=True)
    few_boxes = {"thresholds": spec.thresholds.model_copy(update={"max_boxes": 15})}
    folder = export(seeded.write_model(tmp_path / "model", spec.model_copy(update=few_boxes)))
    engines, image = assert_engines_agree(folder), seeded.photo(160, 120)
    by_torch, by_onnx = (answers_of(engine, image)[0][:5].extras["masks"] for engine in engines)
    assert by_torch.shape == (5, 28, 28)
    np.testing.assert_allclose(by_torch, by_onnx, atol=1e-4)


def test_an_imported_mobilenet_with_the_heads_of_v2(tmp_path):
    """Other trunks, and the other frameworks' conventions, are in the importers' tests."""
    model = source_models.torchvision_model(
        "fasterrcnn_mobilenet_v3_large_fpn",
        min_size=96,
        max_size=160,
        rpn_post_nms_top_n_test=20,
        box_head=faster_rcnn.FastRCNNConvFCHead((256, 7, 7), [256] * 4, [1024], nn.BatchNorm2d),
        rpn_head=rpn.RPNHead(256, 15, conv_depth=2),
    )
    import_torchvision(model, tmp_path / "model")
    assert_engines_agree(export(tmp_path / "model"))


def test_a_graph_is_served_with_no_weights_and_no_hub(exported, tmp_path, monkeypatch):
    image = seeded.photo(200, 150)
    (expected,) = answers_of(open_engine(str(exported), "cpu", PlanOptions("torch")), image)
    folder = shutil.copytree(exported, tmp_path / "alone", ignore=lambda *_: ["heads.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with scene(named_source(str(folder), PlanOptions(batch_size=1))) as s:
        actual = s.client.detect(image, min_score=0.01).detections
        assert s.server.metric("roiserve_stage_duration_seconds_count", stage="infer") == 1
    assert_same_detections(actual, expected, score=1e-3, pixels=0.1)


def nodes_that_read_values(graph):
    """The names of the nodes that depend on the inputs' values, and not just on their shapes."""
    tensors, names = {port.name for port in graph.input}, set()
    for node in graph.node:
        if node.op_type != "Shape" and tensors.intersection(node.input):
            tensors.update(node.output)
            names.add(node.name)
    return names


PRINT_PLACEMENT = """
import json, sys
import roiserve_ort
from testing.ops.ort_sessions import CUDA, nodes_by_provider, open_session
print(json.dumps(nodes_by_provider(open_session(sys.argv[1], roiserve_ort.library_path(), CUDA))))
"""


@needs_cuda_provider
@pytest.mark.skipif(not ON_X86, reason="needs onnxruntime-gpu")
def test_with_the_cuda_provider_only_shape_arithmetic_falls_to_the_cpu(exported):
    command = [sys.executable, "-c", PRINT_PLACEMENT, exported / "model.onnx"]
    over_mock = os.environ | environment_or_skip()
    child = subprocess.run(command, env=over_mock, capture_output=True, text=True)
    assert (child.returncode, violations_in(child.stderr)) == (0, []), child.stderr
    nodes = json.loads(child.stdout)
    assert {"Conv", "propose", "ps_roi_align", "select_boxes"} <= set(nodes[CUDA].values())
    graph = onnx.load(exported / "model.onnx").graph
    shape_arithmetic = {node.name for node in graph.node} - nodes_that_read_values(graph)
    assert set(nodes[CPU]) <= shape_arithmetic


def test_asking_for_cuda_and_getting_the_cpu_is_an_error(exported, monkeypatch):
    folder, no_such_gpu = open_folder(str(exported)), ("CUDAExecutionProvider", {"device_id": "99"})
    with pytest.raises(ModelError, match="CUDA"):
        onnx_runtime._open_session(folder, folder.graph.read_bytes(), no_such_gpu)

    # Without cuDNN it raises nothing, and runs on the CPU.
    real, on_cpu = onnxruntime.InferenceSession, ["CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **_: real(*a[:2], on_cpu))
    with pytest.raises(ModelError, match="would have used the CPU"):
        onnx_runtime._open_session(folder, folder.graph.read_bytes(), no_such_gpu)


def test_a_graph_that_cannot_be_used_is_explained(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    with pytest.raises(ModelError, match="fp32 only"):
        open_engine(str(folder), "cpu", PlanOptions("onnxruntime", "bf16"))
    assert (
        open_engine(str(folder), "cpu", PlanOptions(precision="fp32")).digest
        == open_folder(str(folder)).load().digest
    )
    (folder / "heads.safetensors").write_bytes(b"newer weights")
    with pytest.raises(ModelError, match="not exported from the weights"):
        open_engine(str(folder), "cpu", PlanOptions(precision="fp32"))
    fields = json.loads((folder / "model.json").read_text())
    fields["thresholds"]["max_boxes"] = 5
    (folder / "model.json").write_text(json.dumps(fields))
    with pytest.raises(ModelError, match="not exported with the settings"):
        open_engine(str(folder), "cpu", PlanOptions(precision="fp32"))
    (folder / "model.onnx").write_bytes(b"half a file")
    with pytest.raises(ModelError, match=r"cannot load .*model\.onnx"):
        open_engine(str(folder), "cpu", PlanOptions(precision="fp32"))
