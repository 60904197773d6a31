"""Which plan a model gets, before any autotuning."""

from dataclasses import replace

import pytest
import torch

from roiserve.core.errors import ModelError
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.planner import choose_plan
from roiserve.store.folder import open_folder
from testing import darknet
from testing.measurements import FASTEST
from testing.server_process import roiserve_here

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture
def plan_for(folder_of, monkeypatch):
    def plan_for(kind, mebibytes=14_500, **options):
        monkeypatch.setattr(
            "roiserve.engines.memory_estimate.gpu_memory_limit", lambda device: mebibytes << 20
        )
        folder = open_folder(str(folder_of(kind)))
        return choose_plan(folder, folder.load, torch.device("cuda", 0), PlanOptions(**options))

    return plan_for


def test_auto_asks_for_every_fast_path_and_a_flag_turns_one_off(plan_for):
    assert plan_for("yolo") == FASTEST
    assert plan_for("yolo", graphs=False, batch_size=2) == replace(
        FASTEST, graphs=False, batch_size=2
    )
    assert plan_for("yolo", fusion=False, jpeg=True) == replace(FASTEST, fusion=False, jpeg=True)
    assert plan_for("dpm", graphs=True) == Plan("torch", "fp32", 1, tuned_kernels=True)


def test_the_default_batch_takes_at_most_half_of_the_card(plan_for):
    # The small model is estimated at 96 * 128 * 200 values, which is 4.7 MiB in fp16.
    sizes = [plan_for("rfcn", mebibytes).batch_size for mebibytes in (151, 149, 76, 10)]
    assert sizes == [16, 12, 8, 1]
    assert plan_for("rfcn", 151, precision="fp32").batch_size == 8
    assert plan_for("rfcn", 10, batch_size=32).batch_size == 32


def test_fp16_is_refused_on_a_cpu(folder_of):
    with pytest.raises(ModelError, match="fp16 needs a CUDA device"):
        open_engine(str(folder_of("yolo")), "cpu", PlanOptions(precision="fp16"))


def test_auto_stays_in_float32_on_a_cpu_and_int8_is_explained(tmp_path):
    roiserve_here("import", *darknet.write_small(tmp_path), "--out", tmp_path / "it")
    assert (
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions(engine="torch")).plan.precision
        == "fp32"
    )
    with pytest.raises(ModelError, match="yolov3 model has no int8 form"):
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions(precision="int8"))


def test_a_large_yolo_takes_onnx_runtime_only_where_pytorch_has_no_winograd(tmp_path, monkeypatch):
    (cfg := tmp_path / "dense.cfg").write_text(darknet.SMALL_CFG.replace("groups=8", "groups=1"))
    roiserve_here(
        "import", cfg, darknet.write_weights(cfg, tmp_path / "w.weights"), "--out", tmp_path / "it"
    )
    folder = open_folder(str(tmp_path / "it"))
    arguments = (folder, folder.load, torch.device("cpu"), PlanOptions())
    assert choose_plan(*arguments) == Plan("torch", "fp32", 4)
    folder.graph.touch()
    for has_onednn, engine in ((True, "torch"), (False, "onnxruntime")):
        monkeypatch.setattr("roiserve.engines.planner.has_onednn", lambda has=has_onednn: has)
        assert choose_plan(*arguments) == Plan(engine, "fp32", 4)
