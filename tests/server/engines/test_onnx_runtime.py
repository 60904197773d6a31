"""Exported models, and the ONNX Runtime engine beside the PyTorch one."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from roiserve import import_torchvision
from roiserve.core.errors import ModelError
from roiserve.engines import graph_cache, onnx_runtime
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode
from roiserve.store.folder import open_folder
from roiserve_client import Client
from testing import seeded, source_models
from testing.server_process import assert_same_detections, roiserve_here, running_server
from testing.source_models import answers_of, assert_agree

pytestmark = pytest.mark.usefixtures("seeded_hub")


def export(folder):
    roiserve_here("export", folder, "--out", folder.with_name("exported"))
    return folder.with_name("exported")


@pytest.fixture(scope="module")
def exported_once():
    return {}


@pytest.fixture
def exported(model_folder, exported_once):
    return exported_once.get("rfcn") or exported_once.setdefault("rfcn", export(model_folder))


def assert_engines_agree(folder, device="cpu"):
    by_torch = open_engine(str(folder), "cpu", PlanOptions("torch", "fp32"))
    by_onnx = open_engine(str(folder), device, PlanOptions("onnxruntime", "fp32"))
    wide = [source_models.photo(120 + extra, 180 + extra) for extra in range(5)]
    tall = [image.transpose(Image.Transpose.TRANSPOSE) for image in wide]
    for images in (wide, tall):
        alone = [answers_of(by_torch, image)[0] for image in images]
        answers = answers_of(by_onnx, *images) + answers_of(by_torch, *images)
        answers += answers_of(by_onnx, images[0])
        for actual, expected in zip(answers, alone * 3, strict=False):
            assert_agree(actual, expected, by_torch.spec, at_least=5)
    blank = [answers_of(engine, Image.new("RGB", (180, 60)))[0] for engine in (by_onnx, by_torch)]
    assert_agree(*blank, by_torch.spec, at_least=1)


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


@pytest.mark.parametrize("family", ["deformable-rfcn", "faster-rcnn"])
def test_other_families_are_exported_on_the_way(spec, tmp_path, family):
    assert_engines_agree(
        seeded.write_model(tmp_path, seeded.small_spec(spec.backbone, family=family))
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "origin"),
    [
        ("fasterrcnn_resnet50_fpn_v2", "torchvision"),
        ("fasterrcnn_mobilenet_v3_large_fpn", "torchvision"),
        ("resnet18", "detectron2"),  # their rules, on a trunk that exports in half the time
    ],
)
def test_imported_models(tmp_path, monkeypatch, name, origin):
    monkeypatch.undo()  # back to the real hub cache
    small = {"min_size": 96, "max_size": 160, "rpn_post_nms_top_n_test": 20}
    import_torchvision(source_models.torchvision_model(name, **small), tmp_path / "model")
    path = tmp_path / "model/model.json"
    path.write_text(path.read_text().replace("torchvision", origin))
    assert_engines_agree(export(tmp_path / "model"))


def test_a_graph_is_served_with_no_weights_and_no_hub(exported, client, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "alone", ignore=lambda *_: ["heads.safetensors"])
    image, hub = seeded.photo(200, 150), {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with running_server(folder, "--device=cpu", **hub) as server, Client(server.address) as other:
        actual = other.detect(image, min_score=0.01).detections
        assert server.metric("roiserve_stage_duration_seconds_count", stage="infer") == 1
    expected = client.detect(image, min_score=0.01).detections
    assert_same_detections(actual, expected, score=1e-3, pixels=0.1)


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


def test_an_export_at_load_is_kept_until_the_model_changes(folder_of, tmp_path, monkeypatch):
    def export(folder):
        exports.append(folder.name)
        return b"graph %d" % len(exports)

    exports, folder = [], shutil.copytree(folder_of("yolo"), tmp_path / "it")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(graph_cache, "export_in_subprocess", export)

    def graph():
        return graph_cache.load_or_export_graph(open_folder(str(folder)))

    assert graph() == graph() == b"graph 1"
    (kept,) = (tmp_path / "cache/roiserve/graphs").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert graph() == graph() == b"graph 2"
    for number, file in enumerate(("weights.safetensors", "model.json"), 3):
        (folder / file).write_bytes((folder / file).read_bytes().replace(b"0.45", b"0.4") + b" ")
        assert graph() == b"graph %d" % number
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "model.json"))  # where nothing can be kept
    assert graph() == b"graph 5"
