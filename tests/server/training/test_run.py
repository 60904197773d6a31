"""Whole training runs, on a seeded backbone and small images."""

import filecmp
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from roiserve.core.errors import DataError
from roiserve.core.images import DecodeOptions
from roiserve.store.folder import load_model, open_folder
from roiserve.store.hub import load_backbone
from roiserve.training import checkpoint, run
from testing.seeded import small_spec
from testing.server_process import roiserve_here
from testing.squares import write_squares
from testing.triangles import write_triangles

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture
def train(spec, monkeypatch):
    """Trains a small model. Calibration takes longer than most of these runs, so is on request."""
    calibrate = run.calibrate_folder

    def train(data, out, *, calibrates=False, **settings):
        def calibrate_quickly(folder, paths):
            return calibrate(folder, paths[:2]) if calibrates else []

        monkeypatch.setattr(run, "calibrate_folder", calibrate_quickly)
        run.train_model(data, out, run.Settings(**settings))

    monkeypatch.setattr(run, "default_spec", lambda *kind: small_spec(spec.backbone, *kind))
    return train


@pytest.fixture
def small_batches(monkeypatch):
    """Learning simple shapes takes many steps, but few images in each."""
    monkeypatch.setattr("roiserve.training.loop._IMAGES_PER_STEP", 4)


@pytest.fixture(scope="module")
def feature_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("features")


def evaluate(*arguments):
    return json.loads(roiserve_here("eval", *arguments, "--json", "--precision=fp32"))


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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rfcn", "deformable-rfcn", "faster-rcnn"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("small_batches")
def test_a_trained_model_finds_objects_that_it_has_not_seen(
    train, tmp_path, caplog, feature_cache, family, device
):
    data, out = write_squares(tmp_path / "data", train=24, val=3, test=16), tmp_path / "model"
    settings = {"device": device, "train_backbone": device == "cuda", "cache": feature_cache}
    with caplog.at_level(logging.INFO, "roiserve"):
        train(data, out, family=family, epochs=8, calibrates=True, **settings)
    assert caplog.text.count("on 3 held-out photos") == 8
    assert sorted(path.suffix for path in out.iterdir()) == [".json", *[".safetensors"] * 2]
    assert load_model(str(out)).calibration
    assert evaluate(out, data)["map"] > 80
    with pytest.raises(DataError, match="already holds a model"):
        train(data, out)


@pytest.mark.slow
def test_a_trained_backbone_lies_in_the_folder_and_a_run_from_it_keeps_it(train, spec, tmp_path):
    data = write_squares(tmp_path / "data", train=2)
    train(data, tmp_path / "out", epochs=2, train_backbone=True)
    model, before = load_model(str(tmp_path / "out")), load_backbone(spec.backbone).state_dict()
    after = model.detector.backbone.trunk.state_dict()
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"layer2", "layer3", "layer4"}
    assert max((before[name] - after[name]).abs().max() for name in before) < 1e-4
    assert model.spec.backbone is None

    train(data, tmp_path / "more", epochs=1, start=str(tmp_path / "out"))
    kept = load_model(str(tmp_path / "more")).detector.backbone.trunk.state_dict()
    torch.testing.assert_close(kept, after, rtol=0, atol=0)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("small_batches")
def test_masks_are_learnt_on_tiles_and_a_finished_run_goes_on(
    train, tmp_path, caplog, feature_cache, device
):
    data, out = write_triangles(tmp_path / "data", (300, 220), train=4, test=3), tmp_path / "model"
    (data / "train/0.png").write_bytes((data / "train/0.png").read_bytes()[:-200])
    settings = {"device": device, "cache": feature_cache}
    with caplog.at_level(logging.INFO, "roiserve"):
        train(data, out, tile=128, masks=True, epochs=6, calibrates=True, **settings)
    for line in ("0.png: left out, since", "tiles of 3 photos", "Calibrating on"):
        assert line in caplog.text
    model = load_model(str(out))
    assert (model.spec.format_version, model.spec.tile, bool(model.calibration)) == (2, 128, True)
    report = evaluate(out, data)
    assert report["map"] > 80
    assert report["mask"]["map"] > 40  # a filled box would score 0

    train(data, tmp_path / "more", start=str(out), epochs=1, **settings)
    assert open_folder(str(tmp_path / "more")).spec == model.spec
    assert evaluate(tmp_path / "more", data)["mask"]["map"] > 40


@pytest.mark.slow
def test_a_folder_records_its_bands_and_range_and_is_run_with_them(train, tmp_path, caplog):
    """Float scenes of five bands must teach and score as the 8-bit images that they hold do."""
    images, scenes = (write_triangles(tmp_path / one, (150, 100), train=1) for one in "ab")
    for path in scenes.glob("train/*.png"):
        colours = np.asarray(Image.open(path), np.float32) / 256
        samples = np.dstack([colours[::-1, :, :2], colours[..., ::-1]])
        layout = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(path.with_suffix(".tif"), samples, **layout)
        path.unlink()
    options = DecodeOptions(bands=(5, 4, 3), range=(0, 255 / 256))
    train(images, plain := tmp_path / "plain", epochs=1, tile=128)
    train(
        scenes,
        banded := tmp_path / "banded",
        epochs=1,
        tile=128,
        decode_options=options,
        calibrates=True,
    )
    assert open_folder(str(banded)).spec.decode_options == options
    assert filecmp.cmp(banded / "heads.safetensors", plain / "heads.safetensors", shallow=False)
    assert "left out" not in caplog.text  # of training or of calibration
    assert "bands" not in (plain / "model.json").read_text()

    assert evaluate(banded, scenes) == evaluate(plain, images)
    flags = ("--bands=5,4,3", f"--range=0,{255 / 256}")
    assert evaluate(plain, scenes, "--tile=0", *flags) == evaluate(plain, images, "--tile=0")


def test_what_cannot_be_learnt_is_explained(train, folder_of, tmp_path):
    data, out = write_squares(tmp_path / "data", train=3), tmp_path / "out"
    with pytest.raises(DataError, match="no object has a usable mask"):
        train(data, out, masks=True)
    with pytest.raises(DataError, match="is an imported yolov3 model"):
        train(data, out, start=str(folder_of("yolo")))
    with pytest.raises(DataError, match="is rfcn, not faster-rcnn"):
        train(data, out, start=str(folder_of("rfcn")), family="faster-rcnn")


@pytest.mark.slow
def test_a_truncated_feature_file_is_computed_again(train, tmp_path):
    data, cache = write_squares(tmp_path / "data", train=2), tmp_path / "cache"
    train(data, tmp_path / "first", epochs=1, cache=cache)
    for path, length in zip(sorted(cache.iterdir()), (0, 20, -1), strict=False):
        path.write_bytes(path.read_bytes()[:length])
    train(data, tmp_path / "second", epochs=1, cache=cache)
    first, second = (tmp_path / name / "heads.safetensors" for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


def test_tiles_that_show_no_object_are_an_error(train, tmp_path):
    Image.new("RGB", (2000, 1500)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.0015 0.002")
    (tmp_path / "classes.txt").write_text("speck")
    with pytest.raises(DataError, match="every object is too small to learn"):
        train(tmp_path, tmp_path / "model", tile=1900, size=128)
