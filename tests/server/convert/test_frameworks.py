"""Models that the real frameworks have trained give those frameworks' answers."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from typer.testing import CliRunner

from roiserve.cli.main import app
from roiserve.convert.importers.rcnn.sources.unpickler import read_checkpoint
from roiserve.core.errors import ModelError
from testing import source_models
from testing.frameworks import shapes
from testing.server_process import PATIENCE, ROOT, roiserve_here, running_server

pytestmark = pytest.mark.slow
SIZES = [(96, 72), (150, 113), (60, 90), (400, 300), (200, 90), (120, 160)]
STRIPS = [(1333, 64), (1200, 60), (70, 1500), (64, 1400)]  # cheap at torchvision's default size


class Files(NamedTuple):
    """What a framework's training leaves in its output folder."""

    checkpoint: str
    to_record: str
    evaluators_results: str | None


FILES = {
    "detectron2": Files("model_final.pth", "model_final.pth", "coco_instances_results.json"),
    "mmdetection": Files("epoch_1.pth", "epoch_1.pth", "results.segm.json"),
    "torchvision": Files("weights.pth", "whole_model.pth", None),
}


def python_with(framework):
    if framework == "torchvision":
        return sys.executable
    python = ROOT / "build" / framework / "bin/python"
    if not python.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `make frameworks`")
    return python


def run_in(folder, framework, *arguments):
    command = [python_with(framework), *arguments]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=2 * PATIENCE
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a framework's folder, with photos/, output/, recorder.py and its answers.json."""
    root = tmp_path_factory.mktemp("frameworks")

    @cache
    def train_and_record(framework):
        (folder := root / f"in_{framework}").mkdir(exist_ok=True)
        python_with(framework)
        shapes.write_shapes(folder / "train", [(64, 64)] * 200, seed=0)
        shapes.write_shapes(folder / "photos", STRIPS if framework == "torchvision" else SIZES, 1)
        shapes.store_sideways(folder / "photos/2.jpg")
        (folder / "recorder.py").write_text(roiserve_here("recorder"))
        checkpoint = f"output/{FILES[framework].to_record}"
        for step in (
            [Path(shapes.__file__).with_name(f"train_{framework}.py")],
            ["recorder.py", framework, checkpoint, "photos", "--out=answers.json"],
        ):
            run = run_in(folder, framework, *step)
            assert run.returncode == 0, run.stderr
        return folder

    yield train_and_record
    shutil.rmtree(root)


def compare(*arguments):
    command = ["compare", *map(str, arguments), "--json"]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["agrees"])
    return report


def import_and_check(framework, folder, out, *flags):
    checkpoint = folder / "output" / FILES[framework].checkpoint
    check = ("--check", folder / "photos", "--source-python", python_with(framework))
    return roiserve_here("import", checkpoint, "--out", out, *check, *flags)


@pytest.mark.parametrize("framework", FILES)
def test_served_with_no_flags_it_gives_the_frameworks_answers(trained, tmp_path, framework):
    folder, files = trained(framework), FILES[framework]
    recordings = [folder / "answers.json"]
    if files.evaluators_results:
        recordings.append(folder / "output" / files.evaluators_results)
    roiserve_here("import", folder / "output" / files.checkpoint, "--out", tmp_path / "model")
    with running_server(tmp_path / "model") as server:
        for recording in recordings:
            report = compare(recording, server.address, folder / "photos")
            assert report["agrees"], report
            assert report["matched"] >= 2 * report["photos"]
            assert len(report["classes"]) == len(shapes.CLASSES)
            assert report["largest_differences"]["mask_iou"] >= 0.99


@pytest.mark.parametrize("framework", FILES)
def test_check_runs_the_source_in_its_own_python(trained, tmp_path, framework):
    assert "They agree" in import_and_check(framework, trained(framework), tmp_path / "model")


def test_check_compares_detectron2s_keypoints(tmp_path):
    size, *_ = source_models.restore_recorded("detectron2_keypoint", tmp_path)
    source_models.photo(*size).save(tmp_path / "photo.png")
    check = ("--check", tmp_path / "photo.png", "--source-python", python_with("detectron2"))
    printed = roiserve_here("import", tmp_path / "model.pth", "--out", tmp_path / "model", *check)
    assert "pixels in a keypoint" in printed


OWN_BACKBONES = Path(shapes.__file__).with_name("own_backbones.py")


def test_detectron2_exports_a_users_backbone_for_bgr_input(trained, tmp_path):
    folder, config = trained("detectron2"), tmp_path / "own.yaml"
    model = {
        "BACKBONE": {"NAME": "build_gated_backbone"},
        "ANCHOR_GENERATOR": {"SIZES": [[48]]},
        "RPN": {"IN_FEATURES": ["p3"]},  # one of its five maps, and not the first
        "ROI_HEADS": {"IN_FEATURES": ["p3"]},
    }
    config.write_text(json.dumps({"_BASE_": f"{folder}/output/config.yaml", "MODEL": model}))
    flags = (config, "--source-module", OWN_BACKBONES, "--boxes-only")
    printed = import_and_check("detectron2", folder, tmp_path / "model", *flags)
    assert "They agree" in printed
    assert "bgr true" in printed
    assert {file.name for file in (tmp_path / "model").iterdir()} == {"model.json", "model.onnx"}


def test_mmdetection_exports_a_users_backbone_and_checks_it_without_photos(trained, tmp_path):
    checkpoint, config = trained("mmdetection") / "output/epoch_1.pth", tmp_path / "own.py"
    stored = read_checkpoint(checkpoint)[0]["meta"]["cfg"]
    changes = (
        "model['backbone']['type'] = 'GatedResNet'",
        "model['roi_head']['mask_head']['conv_cfg'] = dict(type='ConvWS')",
    )
    config.write_text("\n".join([stored, *changes]))
    source = ("--source-python", python_with("mmdetection"), "--source-module", OWN_BACKBONES)
    printed = roiserve_here("import", checkpoint, config, "--out", tmp_path / "model", *source)
    assert "They agree" in printed
    assert "a mask IoU" in printed


def test_the_recorder_is_run_on_python_3_8(tmp_path):
    assert run_in(tmp_path, "mmdetection", "--version").stdout.startswith("Python 3.8.")


def test_check_catches_a_setting_that_is_not_the_sources(trained, tmp_path):
    folder = trained("mmdetection")
    with pytest.raises(ModelError, match="does not give its source's answers"):
        import_and_check("mmdetection", folder, tmp_path / "model", "--anchor-ratios=2,1,0.5")
    assert not list(tmp_path.iterdir())


def test_a_recording_catches_a_wrong_guess(trained, tmp_path):
    folder = trained("detectron2")
    alone = shutil.copy(folder / "output/model_final.pth", tmp_path)
    flags = ("--short-side=72", "--long-side=112", "--proposals=100", "--std=58,57,57")
    printed = roiserve_here("import", alone, "--out", tmp_path / "model", *flags)
    assert "guessed  --anchor-sizes 32,64,128,256,512" in printed
    assert not compare(folder / "answers.json", tmp_path / "model", folder / "photos")["agrees"]


def test_the_recorder_refuses_to_run_on_random_weights(trained, tmp_path):
    folder, config = trained("detectron2"), tmp_path / "other.yaml"
    config.write_text(f"_BASE_: {folder}/output/config.yaml\nMODEL: {{KEYPOINT_ON: true}}")
    arguments = ("output/model_final.pth", "photos", "--config", config, "--out", tmp_path / "x")
    run = run_in(folder, "detectron2", "recorder.py", "detectron2", *arguments)
    assert "error: the configuration needs roi_heads.keypoint_head." in run.stderr
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --source-python with an interpreter that has detectron2"),
        (["--source-python=missing/python"], "cannot run --source-python missing/python"),
        (["--source-python", sys.executable], "No module named 'detectron2'"),
    ],
)
def test_check_says_what_it_lacks(trained, tmp_path, flags, message):
    folder = trained("detectron2")
    arguments = (folder / "output", "--out", tmp_path / "model", "--check", folder / "photos")
    with pytest.raises(ModelError, match=message):
        roiserve_here("import", *arguments, *flags)


def test_check_needs_the_sources_configuration(trained, tmp_path):
    folder = trained("detectron2")
    alone = shutil.copy(folder / "output/model_final.pth", tmp_path)
    with pytest.raises(ModelError, match="runs the source on its own configuration"):
        roiserve_here("import", alone, "--out", tmp_path / "model", "--check", folder / "photos")


def test_two_empty_answers_prove_nothing(trained, tmp_path):
    folder = trained("torchvision")
    weights = torch.load(folder / "output/weights.pth")
    weights["roi_heads.box_predictor.cls_score.bias"][0] = 1000  # the background's
    torch.save(weights, tmp_path / "blind.pth")
    flags = ("--out", tmp_path / "model", "--check", folder / "photos/1.jpg")
    with pytest.raises(ModelError, match="needs photos in which the model finds something"):
        roiserve_here("import", tmp_path / "blind.pth", *flags)
