"""Which precision a CPU serves: what a calibration allows, and what voids one."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import roiserve
from roiserve.core.errors import ModelError
from roiserve.engines import planner
from roiserve.engines.autotune import cpu, measurement
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.store.folder import (
    CALIBRATION_FILE,
    SPEC_FILE,
    load_model,
    open_folder,
)
from testing import source_models
from testing.environment import ON_X86
from testing.server_process import roiserve_here

pytestmark = [
    pytest.mark.usefixtures("seeded_hub"),
    pytest.mark.skipif(not ON_X86, reason="needs an x86 CPU"),
]
REAL_IMAGES = Path(measurement.__file__).parent / "sample_images"


@cache
def calibrate(folder):
    out = folder.with_name(f"{folder.name}-calibrated")
    roiserve_here("import", folder, "--calibrate", REAL_IMAGES, "--out", out)
    return out


@pytest.fixture
def calibrated(model_folder, tmp_path):
    return allow(shutil.copytree(calibrate(model_folder), tmp_path / "it"), "int8")


def edit_calibration(folder, **changes):
    tensors = load_file(folder / CALIBRATION_FILE) | changes
    kept = {name: value.clone() for name, value in tensors.items() if value is not None}
    save_file(kept, folder / CALIBRATION_FILE)
    return folder


def allow(folder, *precisions):
    flags = {f"allows_{one}": torch.tensor(one in precisions) for one in ("int8", "bf16")}
    return edit_calibration(folder, **flags)


def served_precision(folder):
    opened = open_folder(str(folder))
    return planner.choose_plan(opened, opened.load, torch.device("cpu"), PlanOptions()).precision


def model_version(folder, precision):
    with roiserve.load(folder, "cpu", precision) as model:
        return model.list_models()[0].version


@pytest.mark.slow
def test_a_cpu_stays_in_float32_without_leave_whatever_it_could_run(
    model_folder, calibrated, monkeypatch
):
    monkeypatch.setattr(planner, "cpu_supports_precision", lambda _: True)
    assert served_precision(calibrated) == "int8"
    assert served_precision(model_folder) == served_precision(allow(calibrated)) == "fp32"
    assert (
        open_engine(str(calibrated), "cpu", PlanOptions(precision="int8")).plan.precision == "int8"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allowed", "seconds", "fastest"),
    [
        (["int8", "bf16"], {"int8": 2, "bf16": 1}, "bf16"),
        (["int8", "bf16"], {"int8": 1, "bf16": 2}, "int8"),
        (["bf16"], {"fp32": 1, "bf16": 2}, "fp32"),
    ],
)
def test_the_fastest_is_timed_once(calibrated, monkeypatch, tmp_path, allowed, seconds, fastest):
    timed = []

    def time_plans(_, plans):
        timed.append(plans)
        return {plan: seconds[plan.precision] for plan in plans}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(planner, "cpu_supports_precision", lambda _: True)
    monkeypatch.setattr(cpu, "_time_plans", time_plans)
    allow(calibrated, *allowed)
    assert [served_precision(calibrated), served_precision(calibrated)] == [fastest] * 2
    assert len(timed) == 1
    monkeypatch.setattr(cpu, "cpu_model", lambda: ["another"])
    served_precision(calibrated)
    assert len(timed) == 2


@pytest.mark.slow
def test_real_engines_are_timed(calibrated, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(planner, "cpu_supports_precision", lambda _: True)
    monkeypatch.setattr(cpu, "_ROUNDS", 1)
    precision = served_precision(allow(calibrated, "int8", "bf16"))
    (record,) = (tmp_path / "cache/roiserve/timings").iterdir()
    seconds = json.loads(record.read_text())
    assert min(seconds, key=seconds.get) == f"PyTorch in {precision}"
    assert len(seconds) == 2


def test_a_released_calibration_allows_int8(calibrated):
    edit_calibration(calibrated, preprocessing_sha256=None, allows_int8=None, allows_bf16=None)
    assert served_precision(calibrated) == "int8"


@pytest.mark.parametrize("change", [{"short_side": 64}, {"mean": [0, 0, 0]}])
def test_a_change_of_preprocessing_voids_a_calibration(calibrated, caplog, change):
    fields = json.loads((calibrated / SPEC_FILE).read_text())
    fields["labels"][0] = "renamed"
    (calibrated / SPEC_FILE).write_text(json.dumps(fields))
    assert served_precision(calibrated) == "int8"
    fields["preprocessing"] |= change
    (calibrated / SPEC_FILE).write_text(json.dumps(fields))
    assert served_precision(calibrated) == "fp32"
    assert "the preprocessing has changed" in caplog.text


@pytest.mark.slow
def test_a_calibration_that_does_not_fit_is_not_used(calibrated, caplog):
    file = calibrated / CALIBRATION_FILE
    good = {name: value.clone() for name, value in load_file(file).items()}
    name = "backbone.neck.c4.0.input_means"
    faults = {
        "other weights": good | {"weights_sha256": good["weights_sha256"] + 1},
        "are damaged": good | {name: good[name] / 0},
        "has no": {key: value for key, value in good.items() if key != name},
        "header": None,
    }
    for cause, tensors in faults.items():
        save_file(tensors, file) if tensors else file.write_bytes(b"half a file")
        assert served_precision(calibrated) == "fp32"
        assert cause in caplog.text
    with pytest.raises(ModelError, match="int8 needs a calibration"):
        open_engine(str(calibrated), "cpu", PlanOptions(precision="int8"))


def test_auto_takes_a_graph_unless_int8_is_to_be_had(calibrated):
    (calibrated / "model.onnx").touch()
    assert open_engine(str(calibrated), "cpu").plan.engine == "torch"
    (calibrated / CALIBRATION_FILE).unlink()
    with pytest.raises(ModelError, match="ONNX Runtime cannot load"):
        open_engine(str(calibrated), "cpu")


@pytest.mark.slow
def test_the_version_changes_with_the_precision_and_the_ranges(model_folder, calibrated):
    exact, rounded = model_version(calibrated, "fp32"), model_version(calibrated, "auto")
    assert exact == model_version(model_folder, "auto")
    edit_calibration(calibrated, **{"backbone.neck.c4.0.input_limits": torch.tensor([0.0, 99.0])})
    assert (
        len({exact, rounded, model_version(calibrated, "auto"), model_version(calibrated, "bf16")})
        == 4
    )


@pytest.mark.slow
def test_a_model_that_rounds_badly_is_left_in_float32(tmp_path):
    model = source_models.torchvision_model("resnet18", **source_models.SMALL)
    block = model.backbone.body.layer3[0]
    block.bn1.bias[0], block.conv2.weight.data[:, 0] = 1e4, 0
    roiserve.import_torchvision(model, tmp_path / "it")
    report = roiserve_here(
        "import", tmp_path / "it", "--calibrate", REAL_IMAGES, "--out", tmp_path / "new"
    )
    assert "int8 is not allowed" in report
    assert "objects stay" in report
    assert "int8" not in load_model(str(tmp_path / "new")).precisions


@pytest.mark.slow
def test_images_that_show_nothing_allow_nothing(model_folder, tmp_path):
    source = shutil.copytree(model_folder, tmp_path / "strict")
    fields = json.loads((source / SPEC_FILE).read_text())
    fields["thresholds"]["min_score"] = 1
    (source / SPEC_FILE).write_text(json.dumps(fields))
    report = roiserve_here("import", source, "--calibrate", REAL_IMAGES, "--out", tmp_path / "new")
    assert "too few objects" in report
    assert served_precision(tmp_path / "new") == "fp32"
