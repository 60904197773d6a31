import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from roiserve.core.errors import DataError
from roiserve.models.preprocessing.collate import Collator
from roiserve.store.folder import load_model
from roiserve.store.hub import load_backbone
from roiserve.training import checkpoint, run
from roiserve.training.augmentation import image_views
from roiserve.training.datasets import read_dataset
from roiserve.training.features import FeatureCache, LiveFeatures
from roiserve.training.losses import Example, image_loss
from roiserve.training.recipe import hold_out, untrained_detector
from testing.seeded import small_spec
from testing.server_process import roiserve_here
from testing.squares import write_squares

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture
def train(spec, monkeypatch):
    monkeypatch.setattr(run, "default_spec", lambda *kind: small_spec(spec.backbone, *kind))
    return lambda data, out, **settings: run.train_model(data, out, run.Settings(**settings))


@pytest.fixture
def stop_after_one_step(monkeypatch):
    """Gives the steps at which a checkpoint was saved."""
    save, saved = checkpoint.Checkpoint.save, []

    def save_and_stop_once(self, state, steps_done):
        save(self, state, steps_done)
        saved.append(steps_done)
        if saved == [1]:
            raise KeyboardInterrupt

    def start():
        monkeypatch.setattr(checkpoint.Checkpoint, "save", save_and_stop_once)
        monkeypatch.setattr("roiserve.training.loop._SECONDS_BETWEEN_CHECKPOINTS", 0)
        return saved

    return start


@pytest.mark.parametrize("family", ["rfcn", "deformable-rfcn", "faster-rcnn"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_trained_model_finds_objects_that_it_has_not_seen(
    train, tmp_path, caplog, family, device
):
    data, out = write_squares(tmp_path / "data", train=48, val=6, test=16), tmp_path / "model"
    with caplog.at_level(logging.INFO, "roiserve"):
        train(data, out, family=family, epochs=8, device=device, train_backbone=device == "cuda")
    assert caplog.text.count("on 6 held-out photos") == 8
    assert sorted(path.suffix for path in out.iterdir()) == [".json", *[".safetensors"] * 2]
    assert load_model(str(out)).calibration
    assert json.loads(roiserve_here("eval", out, data, "--json"))["map"] > 80
    with pytest.raises(DataError, match="already holds a model"):
        train(data, out)


def test_a_trained_backbone_lies_in_the_folder(train, spec, tmp_path):
    train(
        write_squares(tmp_path / "data", train=4), tmp_path / "out", epochs=2, train_backbone=True
    )
    model, before = load_model(str(tmp_path / "out")), load_backbone(spec.backbone).state_dict()
    after = model.detector.backbone.trunk.state_dict()
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"layer2", "layer3", "layer4"}
    assert max((before[name] - after[name]).abs().max() for name in before) < 1e-4
    assert model.spec.backbone is None


def test_a_stopped_run_resumes_to_the_same_weights(train, tmp_path, stop_after_one_step):
    data = write_squares(tmp_path / "data", train=10)
    settings = {"epochs": 2, "seed": 3, "cache": tmp_path / "cache"}
    train(data, tmp_path / "whole", **settings)
    saved = stop_after_one_step()
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "resumed", **settings)
    with pytest.raises(DataError, match="from a run with seed 3, not 4"):
        train(data, tmp_path / "resumed", **settings | {"seed": 4})
    with pytest.raises(DataError, match="from a run with family rfcn, not faster-rcnn"):
        train(data, tmp_path / "resumed", **settings, family="faster-rcnn")
    train(data, tmp_path / "resumed", **settings)
    assert saved == [1, 2, 3, 4]
    whole, resumed = (tmp_path / name / "heads.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


def test_a_checkpoint_of_format_1_resumes(train, tmp_path):
    """The file is too large to keep, so this keeps its header and fills in the values."""
    header = json.loads(Path(__file__).with_name("checkpoint_1.json").read_text())
    tensors = {name: torch.rand(shape).half().float() for name, shape in header["shapes"].items()}
    (tmp_path / "out/.training").mkdir(parents=True)
    save_file(tensors, tmp_path / "out/.training/checkpoint.safetensors", header["metadata"])
    train(write_squares(tmp_path / "data", train=8), tmp_path / "out", epochs=1)
    written = load_file(tmp_path / "out/heads.safetensors")
    assert all(torch.equal(value.float(), tensors[name]) for name, value in written.items())


def test_the_disk_is_checked_before_any_features_are_computed(train, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(DataError, match=r"need 0\.2 GB, but .*cache has 0\.1 GB free"):
        train(write_squares(tmp_path / "data", train=3), tmp_path / "out", cache=tmp_path / "cache")
    assert not any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("splits", [{"test": 2}, {"val": 2, "test": 2}])
def test_training_never_falls_back_on_a_test_split(train, tmp_path, splits):
    with pytest.raises(DataError, match="no photos to train on"):
        train(write_squares(tmp_path / "data", **splits), tmp_path / "model")


def test_validation_photos_are_never_trained_on(tmp_path):
    data = read_dataset(write_squares(tmp_path, train=30, val=4))
    assert [len(part) for part in hold_out(data)] == [30, 4]
    photos, held = hold_out(replace(data, train=data.train + data.val))  # as with a trainval list
    assert (len(photos), len(held)) == (31, 3)
    assert not {photo.path for photo in photos} & {photo.path for photo in held}


@torch.no_grad()
def test_cached_views_keep_their_features_and_move_their_boxes(spec, tmp_path):
    photo = read_dataset(write_squares(tmp_path / "data", train=2)).train[1]
    cache = FeatureCache(tmp_path / "cache", "digest")
    live = LiveFeatures(Collator(spec.preprocessing), load_backbone(spec.backbone))
    plain, mirrored = image_views(photo, spec.preprocessing.sizing)
    assert plain not in cache
    cache.add(plain, live)
    assert mirrored not in cache
    for stored, level in zip(cache.load(plain), live.load(plain), strict=True):
        assert ((stored - level).abs() <= 0.002 * level.amax((2, 3), keepdim=True) + 1e-6).all()
    x1, y1, x2, y2 = photo.boxes[0]
    expected = [(160 - x2) * 107 / 160, y1 * 80 / 120, (160 - x1) * 107 / 160, y2 * 80 / 120]
    assert mirrored.boxes()[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_nothing_is_learnt_inside_a_crowd(spec):
    trunk = load_backbone(spec.backbone)
    detector, features = untrained_detector(spec, trunk, 0), trunk(torch.randn(1, 3, 96, 128))
    none, everywhere = torch.zeros(0, 4), torch.tensor([[-999.0, -999, 999, 999]])
    example = Example(features, torch.tensor([[96.0, 128]]), none, torch.zeros(0).long(), none)
    assert image_loss(detector, example, torch.Generator()) > 0
    assert image_loss(detector, example._replace(crowds=everywhere), torch.Generator()) == 0
