"""What a release stored must open, and what it offered must stay.

Each release has three files here, which `testing/released/record.py` wrote: an archive of what it
stored, its public names, and a manifest.
"""

import json
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import roiserve
from roiserve.convert.export import settings_digest
from roiserve.models.families import FAMILIES
from roiserve.store.folder import load_model, open_folder
from roiserve.training import checkpoint, features, run
from roiserve_client import Client, Detection, Mask
from testing.batch_jobs import batch_ink, boxes_in, write_sheets
from testing.environment import ROOT
from testing.released.surface import public_surface
from testing.seeded import small_spec
from testing.server_process import assert_same_detections, running_server

HERE = Path(__file__).parent
MANIFESTS = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("*.json"))}


class Release(NamedTuple):
    name: str
    folder: Path
    """Its unpacked archive."""
    manifest: dict


@pytest.fixture(scope="module", params=MANIFESTS)
def release(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("released")
    with tarfile.open(HERE / f"{name}.tar.xz") as archive, pytest.MonkeyPatch.context() as patch:
        archive.extractall(folder, filter="data")
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        patch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        yield Release(name, folder, MANIFESTS[name])
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def served(release):
    """Each model's result, and then the metrics."""

    def results_of(client):
        image = release.folder / "photo.png"
        return {
            model.name: client.detect(image, model.name, model.min_score, max_boxes=5, tile=0)
            for model in client.list_models()
        }

    # By default the server would spend seconds on exporting the YOLO.
    folders = (release.folder / name for name in release.manifest["stages"])
    flags = ("--device=cpu", "--precision=fp32", "--engine=torch", "--max-batch-size=1")
    with (
        running_server(*folders, *flags) as server,
        Client(server.address) as client,
        roiserve.load(str(release.folder / "exported"), device="cpu", precision="fp32") as exported,
    ):
        return results_of(client) | results_of(exported), server.scrape()


@pytest.mark.slow
def test_every_folder_gives_the_answers_that_it_gave(release, served):
    answers = json.loads((release.folder / "answers.json").read_text())
    assert answers.keys() == served[0].keys()
    for name, recorded in answers.items():
        assert_as_recorded(served[0][name], recorded)


def assert_as_recorded(result, recorded):
    assert recorded["detections"]
    assert_same_detections(result.detections, [Detection(*row) for row in recorded["detections"]])
    assert result.model_digest == recorded["digest"]

    masks = [detection.mask.to_array() for detection in result.detections if detection.mask]
    for mask, rle in zip(masks, recorded.get("masks", []), strict=True):
        recorded_mask = Mask(tuple(rle["size"]), rle["counts"]).to_array()
        assert (mask != recorded_mask).sum() <= 0.01 * recorded_mask.sum()
    keypoints = [detection.keypoints for detection in result.detections if detection.keypoints]
    np.testing.assert_allclose(keypoints, recorded.get("keypoints", []), rtol=1e-3, atol=0.02)


@pytest.mark.slow
def test_every_public_name_is_still_there(release, served):
    released = set((HERE / f"{release.name}.txt").read_text().splitlines())
    assert len(released) > 700
    assert sorted(released.difference(public_surface(ROOT, served[1]))) == []


def test_the_settings_digests_stages_and_calibrated_layers_are_as_released(release):
    for name, digest in release.manifest["settings_digests"].items():
        model = load_model(str(release.folder / name))
        assert settings_digest(model.spec).startswith(digest), name
        stages = [stage for stage, _ in model.detector.named_children()]
        assert stages == release.manifest["stages"][name], name
        if name in ("trained", "imported"):
            tensors = load_file(release.folder / name / "calibration.safetensors")
            assert model.calibration.keys() == {key.rpartition(".")[0] for key in tensors} - {""}


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)  # the first with batch jobs
def test_a_batch_job_resumes(release, tmp_path):
    boxes = {"/absent.png": None} | write_sheets(tmp_path, 1)
    for format in ("jsonl", "parquet"):
        out = release.folder / f"batch-{format}"
        status = batch_ink(release.folder / "batch.txt", tmp_path, "--out", out, "--format", format)
        assert (status, boxes_in(out)) == (0, boxes)


def test_other_architectures_have_the_same_weights(release):
    """A cascade, GroupNorm, ResNeXt and MobileNet, whose weights are too large to keep."""
    for name, digest in release.manifest["architectures"].items():
        folder = release.folder / "architectures" / name
        spec = open_folder(str(folder)).spec
        with torch.device("meta"):
            weights = FAMILIES[spec.family].build(spec).state_dict()
        shapes = {key: list(tensor.shape) for key, tensor in weights.items()}
        assert shapes == json.loads((folder / "shapes.json").read_text()), name
        assert settings_digest(spec) == digest, name


@pytest.mark.slow
def test_a_stopped_run_resumes_with_its_cached_features(release, monkeypatch):
    stopped, restore = release.folder / "stopped", checkpoint.Checkpoint.restore
    backbone = open_folder(str(release.folder / "trained")).spec.backbone
    saved, restored = load_file(stopped / ".training/checkpoint.safetensors"), {}

    def restore_and_note(self, state):
        steps_done = restore(self, state)
        restored.update({name: tensor.equal(saved[name]) for name, tensor in state.items()})
        assert steps_done == 1
        return steps_done

    monkeypatch.setattr(run, "default_spec", lambda *kind: small_spec(backbone, *kind))
    monkeypatch.setattr(checkpoint.Checkpoint, "restore", restore_and_note)
    monkeypatch.setattr(features.FeatureCache, "add", lambda *_: pytest.fail("a cache miss"))
    run.train_model(release.folder / "data", stopped, run.Settings(**release.manifest["training"]))
    assert restored == dict.fromkeys(saved, True)
    assert load_model(str(stopped)).spec.backbone == backbone
