"""What release 03cbfb1 stored must open, and what it offered must stay. See record.py."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file

from roiserve.convert.export import settings_digest
from roiserve.store.folder import load_model, open_folder
from roiserve.training import checkpoint, features, run
from roiserve_client import Client, Detection
from testing.seeded import small_spec
from testing.server_process import ROOT, assert_same_detections, running_server
from tests.released.surface import public_surface

HERE = Path(__file__).parent
MODELS = ("trained", "imported", "exported", "yolo", "dpm")
TWO_STAGES = ["backbone", "proposals", "roi_head", "suppression"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(HERE / "03cbfb1.tar.xz") as archive, pytest.MonkeyPatch.context() as patch:
        archive.extractall(folder, filter="data")
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        patch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def served(stored):
    """Each model's result, and then the metrics."""
    folders = (stored / name for name in MODELS)
    with (
        running_server(*folders, "--device=cpu", "--precision=fp32") as server,
        Client(server.address) as client,
    ):
        results = {
            model.name: client.detect(
                stored / "photo.png", model.name, model.min_score, max_boxes=5
            )
            for model in client.list_models()
        }
        return results, server.scrape()


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_gives_the_answers_that_it_gave(stored, served, name):
    recorded, result = json.loads((stored / "answers.json").read_text())[name], served[0][name]
    assert recorded["detections"]
    assert_same_detections(result.detections, [Detection(*row) for row in recorded["detections"]])
    assert result.model_digest == recorded["digest"]


def test_every_public_name_is_still_there(served):
    released = set((HERE / "03cbfb1.txt").read_text().splitlines())
    assert len(released) > 700
    assert sorted(released.difference(public_surface(ROOT, served[1]))) == []


@pytest.mark.parametrize("name", ["trained", "imported"])
def test_a_calibration_names_the_same_layers(stored, name):
    tensors = load_file(stored / name / "calibration.safetensors")
    layers = {key.rpartition(".")[0] for key in tensors} - {""}
    assert load_model(str(stored / name)).calibration.keys() == layers


@pytest.mark.parametrize(
    ("name", "digest", "stages"),
    [
        ("trained", "8eb78c57d46f8a8a", TWO_STAGES),
        ("imported", "6a6bf7477c85e8c9", TWO_STAGES),
        ("yolo", "88a140e36d312126", ["backbone", "suppression"]),
        ("dpm", "65b7360b2ab7d7b6", ["pyramid", "filters", "placement", "suppression"]),
    ],
)
def test_the_settings_digest_and_the_stages_are_as_released(stored, name, digest, stages):
    model = load_model(str(stored / name))
    assert settings_digest(model.spec).startswith(digest)
    assert [stage for stage, _ in model.detector.named_children()] == stages


def test_a_stopped_run_resumes_with_its_cached_features(stored, monkeypatch):
    backbone, restore = (
        open_folder(str(stored / "trained")).spec.backbone,
        checkpoint.Checkpoint.restore,
    )
    saved, restored = load_file(stored / "stopped/.training/checkpoint.safetensors"), {}

    def restore_and_note(self, state):
        steps_done = restore(self, state)
        restored.update({name: tensor.equal(saved[name]) for name, tensor in state.items()})
        assert steps_done == 1
        return steps_done

    monkeypatch.setattr(run, "default_spec", lambda *kind: small_spec(backbone, *kind))
    monkeypatch.setattr(checkpoint.Checkpoint, "restore", restore_and_note)
    monkeypatch.setattr(features.FeatureCache, "add", lambda *_: pytest.fail("a cache miss"))
    run.train_model(stored / "data", stored / "stopped", run.Settings(epochs=2, validate=False))
    assert restored == dict.fromkeys(saved, True)
    assert load_model(str(stored / "stopped")).spec.backbone == backbone
