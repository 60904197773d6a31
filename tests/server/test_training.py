from pathlib import Path
from statistics import mean

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageDraw

from roiserve.errors import DataError
from roiserve.models.batch import Batching
from roiserve.models.detector import Found
from roiserve.models.hub import load_backbone
from roiserve.training import checkpoint, overlap, run
from roiserve.training.evaluation import average_precisions
from roiserve.training.features import FeatureCache
from roiserve.training.recipe import views_of
from roiserve.training.voc import LabelledPhoto, read_voc
from tests.ops.references import random_boxes
from tests.server.running import roiserve
from tests.server.seeded import LABELS, small_spec

pytestmark = pytest.mark.usefixtures("seeded_hub")
OBJECT = (
    "<object><name>{}</name><bndbox>"
    "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def write_squares(folder, **splits):
    """A VOC folder of coloured squares on grey. The first photo has none."""
    random = np.random.default_rng(0)
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    for split, count in splits.items():
        names = [f"{split}{index}" for index in range(count)]
        (folder / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names))
        for index, name in enumerate(names):
            image, objects = Image.new("RGB", (160, 120), "grey"), ""
            if index:
                x, y, side = random.integers((0, 0, 35), (100, 60, 60))
                ImageDraw.Draw(image).rectangle(
                    (x, y, x + side - 1, y + side - 1), LABELS[index % 3]
                )
                objects = OBJECT.format(LABELS[index % 3], x + 1, y + 1, x + side, y + side)
            image.save(folder / "JPEGImages" / f"{name}.jpg")
            (folder / "Annotations" / f"{name}.xml").write_text(
                f"<annotation>{objects}</annotation>"
            )
    return folder


@pytest.fixture
def train(spec, monkeypatch):
    monkeypatch.setattr(run, "default_spec", lambda labels: small_spec(spec.backbone, labels))
    return run.train_model


def test_a_trained_model_finds_objects_in_photos_that_it_has_not_seen(train, tmp_path):
    data = write_squares(tmp_path / "data", train=48, test=16)
    train(data, tmp_path / "model", epochs=8, seed=0)
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == [
        "heads.safetensors",
        "model.json",
    ]
    *name, value = roiserve("eval", tmp_path / "model", data).stdout.splitlines()[-1].split()
    assert name == ["mAP", "on", "16", "photos"]
    assert float(value) > 80
    with pytest.raises(DataError, match="already holds a model"):
        train(data, tmp_path / "model", epochs=1, seed=0)


def test_a_stopped_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch):
    data = write_squares(tmp_path / "data", train=10)
    settings = {"epochs": 2, "seed": 3, "cache_folder": tmp_path / "cache"}
    train(data, tmp_path / "whole", **settings)
    save, saved = checkpoint.Checkpoint.save, []

    def save_and_stop_once(self, state, steps_done):
        save(self, state, steps_done)
        saved.append(steps_done)
        if saved == [1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.Checkpoint, "save", save_and_stop_once)
    monkeypatch.setattr("roiserve.training.loop._SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "resumed", **settings)
    with pytest.raises(DataError, match="from a run with seed 3, not 4"):
        train(data, tmp_path / "resumed", **settings | {"seed": 4})
    train(data, tmp_path / "resumed", **settings)
    assert saved == [1, 2, 3, 4]
    whole, resumed = (tmp_path / name / "heads.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


@torch.no_grad()
def test_cached_views_keep_their_features_and_move_their_boxes(spec, tmp_path):
    photo = read_voc(write_squares(tmp_path / "data", train=2), ["train"])[1]
    cache, trunk = FeatureCache(tmp_path / "cache", "digest"), load_backbone(spec.backbone)
    batching = Batching(spec.preprocessing.mean, spec.preprocessing.std)
    plain, mirrored = views_of(photo, spec.preprocessing.sizing)
    for view in (plain, mirrored):
        assert view not in cache
        cache.add(view, batching, trunk)
    exact = trunk(batching([photo.decode(plain.sizing)]).pixels)
    for stored, level in zip(cache.load(plain).features, exact, strict=True):
        assert ((stored - level).abs() <= 0.002 * level.amax((2, 3), keepdim=True) + 1e-6).all()
    x1, y1, x2, y2 = photo.boxes[0]
    expected = [(160 - x2) * 107 / 160, y1 * 80 / 120, (160 - x1) * 107 / 160, y2 * 80 / 120]
    assert cache.load(mirrored).boxes[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (OBJECT.format("red", 9, 1, 5, 5), "is not a box"),
        (OBJECT.format("red", "nan", 1, 5, 5), "is not a box"),
        (OBJECT.format("", 1, 1, 5, 5), "has no name"),
        ("<object>", "mismatched tag"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, objects, message):
    data = write_squares(tmp_path, train=1)
    (data / "Annotations" / "train0.xml").write_text(f"<annotation>{objects}</annotation>")
    with pytest.raises(DataError, match=f"train0.xml.*{message}"):
        read_voc(data, ["train"])


def test_a_photo_labelled_on_its_side_is_named(spec, tmp_path):
    data, size = write_squares(tmp_path, train=1), "<width>120</width><height>160</height>"
    (data / "Annotations/train0.xml").write_text(f"<annotation><size>{size}</size></annotation>")
    with pytest.raises(DataError, match=r"train0\.jpg was labelled on its side"):
        read_voc(data, ["train"])[0].decode(spec.preprocessing.sizing)


def test_eval_warns_of_training_photos(model_folder, tmp_path):
    data = write_squares(tmp_path, val=3)
    (data / "ImageSets/Main/trainval.txt").write_text("val1\nval2")
    assert "2 of these 3 photos are in the training" in roiserve("eval", model_folder, data).stderr


def test_training_refuses_a_folder_with_only_a_test_split(train, tmp_path):
    with pytest.raises(DataError, match=r"found no .*trainval\.txt"):
        train(write_squares(tmp_path, test=2), tmp_path / "model", epochs=1, seed=0)


def test_overlaps_match_torchvision():
    a, b = random_boxes(30), random_boxes(20)
    torch.testing.assert_close(overlap.iou(a[:, None], b), torchvision.ops.box_iou(a, b))
    expected = torchvision.ops.generalized_box_iou(a, b)
    torch.testing.assert_close(overlap.generalised_iou(a[:, None], b), expected)


def test_average_precision_follows_the_voc_2007_rule():
    boxes = np.array([[x, 0, x + 10, 10] for x in (0, 20, 40, 60, 80)], np.float32)
    difficult = np.array([False, False, False, True, False])
    photo = LabelledPhoto(Path(), boxes, ("cat", "cat", "cat", "cat", "dog"), difficult)
    answer = [
        Found("cat", 0.95, (60, 0, 70, 10)),  # on a difficult object: ignored
        Found("cat", 0.9, (0, 0, 10, 10)),  # a hit: precision 1 at recall 1/3
        Found("cat", 0.8, (0, 0, 10, 9)),  # a second box on the same object
        Found("cat", 0.7, (80, 0, 90, 10)),  # the wrong class
        Found("cat", 0.6, (20, 0, 30, 6)),  # a hit: precision 1/2 at recall 2/3
        Found("cat", 0.5, (40, 0, 50, 4)),  # too little overlap
    ]
    cat = 100 * mean([1] * 4 + [0.5] * 3 + [0] * 4)
    assert average_precisions([photo], [answer]) == pytest.approx({"cat": cat, "dog": 0})
