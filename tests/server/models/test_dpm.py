"""A part model's answers, on made-up and on published models."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou

from roiserve.core.errors import ModelError
from roiserve.engines.factory import open_engine
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode_file
from roiserve.training.datasets import read_dataset
from roiserve.training.voc_eval import average_precisions
from testing import dpm_files, seeded, source_models
from testing.server_process import roiserve_here
from testing.server_thread import scene


@pytest.fixture
def xml(tmp_path):
    return dpm_files.write_xml(tmp_path)


@pytest.fixture
def mat(tmp_path):
    return dpm_files.write_mat(tmp_path)


def imported(source, tmp_path, *flags, device="cpu"):
    roiserve_here("import", source, "--out", tmp_path / "it", *flags)
    return open_engine(str(tmp_path / "it"), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_made_from_a_patch_finds_it_at_two_sizes(xml, tmp_path, device):
    engine, image = imported(xml, tmp_path, device=device), dpm_files.patch_scene()[0]
    best = source_models.answers_of(engine, image)[0][0]
    assert (best.label, best.box) == ("patch", [40, 24, 72, 72])
    assert best.score == pytest.approx(torch.tensor(3 - 2.0).sigmoid().item(), abs=1e-4)
    doubled = image.resize((320, 256), Image.Resampling.NEAREST)
    assert source_models.answers_of(engine, doubled)[0][0].box == [80, 48, 144, 144]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mirrored_component_finds_the_mirror_and_boxes_are_corrected(mat, tmp_path, device):
    engine, image = imported(mat, tmp_path, device=device), dpm_files.patch_scene()[0]
    mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    (plain, *_), (mirror, *_) = source_models.answers_of(engine, image, mirrored)
    # The first part's centre is 4 pixels left of the window's, and the second's 8 below.
    assert plain.box == pytest.approx([38, 24, 82, 76], abs=1e-3)
    assert mirror.box == pytest.approx([90, 24, 130, 76], abs=1e-3)
    assert mirror.score == pytest.approx(plain.score, abs=0.01)


def test_a_larger_image_has_room_for_more_objects(xml, tmp_path, monkeypatch):
    monkeypatch.setattr("roiserve.models.dpm.detector._MIN_CANDIDATES", 1)
    tiled = Image.fromarray(np.tile(np.array(dpm_files.patch_scene()[0]), (8, 12, 1)))
    (found,) = source_models.answers_of(imported(xml, tmp_path), tiled)
    corners = {(40 + 160 * x, 24 + 128 * y) for x in range(12) for y in range(8)}
    assert corners <= {(round(one.box[0]), round(one.box[1])) for one in found}


@pytest.mark.slow
def test_it_is_served_at_any_size(xml, tmp_path):
    imported(xml, tmp_path)
    with scene(named_source(str(tmp_path / "it"), PlanOptions())) as s:
        sizes = [(1, 1), (39, 39), (40, 40), (3000, 45), (41, 500), (2600, 300)]
        *others, found = s.client.detect_batch(
            [*(seeded.photo(*size) for size in sizes), dpm_files.patch_scene()[0]]
        )
        assert [(one.width, one.height) for one in others] == sizes
        assert (found.detections[0].box, found.batch_size) == ((40, 24, 72, 72), 1)
        assert s.server.metric("roiserve_stage_duration_seconds_count", stage="filters") > 0


def test_it_finds_what_opencv_finds(shared, tmp_path):
    engine = imported(shared / "dpm" / "inriaperson.xml", tmp_path)
    for file, answer in json.loads((shared / "dpm" / "expected.json").read_text())[
        "images"
    ].items():
        (found,) = engine.run([decode_file(shared / "dpm" / file, engine.sizing)]).instances
        expected = [one for one in answer["detections"] if one["score"] > 0]
        assert sum(one.score > 0.5 for one in found) == len(expected)
        for ours, theirs in zip(found, expected, strict=False):
            box = box_convert(torch.tensor([theirs["xywh"]]), "xywh", "xyxy")
            assert box_iou(box, torch.tensor([ours.box])) > 0.8
            assert torch.tensor(ours.score).logit() == pytest.approx(theirs["score"], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["voc2007_car", "voc2007_person", "inriaperson"])
def test_the_published_models_find_their_objects(shared, tmp_path, name):
    label = "car" if "car" in name else "person"
    (tmp_path / "labels.txt").write_text(label)
    engine = imported(
        shared / "dpm" / f"{name}_final.mat", tmp_path, "--labels", tmp_path / "labels.txt"
    )
    if name == "inriaperson":
        best = engine.run([decode_file(shared / "yolo" / "person.jpg", engine.sizing)]).instances[
            0
        ][0]
        assert box_iou(torch.tensor([best.box]), torch.tensor([[190, 97, 274, 378]])) > 0.7
        return
    # A sample, on which weights that reach the published AP give 72.1 and 39.3.
    samples = [one for one in read_dataset(shared / "voc").test if label in one.labels][:20]
    answers = (engine.run([one.decode(engine.sizing)]).instances[0] for one in samples)
    assert average_precisions(samples, answers)[label] > {"car": 70, "person": 38}[label]


def test_what_a_dpm_cannot_do_is_explained(xml, tmp_path):
    imported(xml, tmp_path)
    with pytest.raises(ModelError, match="has no ONNX form"):
        roiserve_here("export", tmp_path / "it", "--out", tmp_path / "graph")
    with pytest.raises(ModelError, match="fp32 only"):
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions("torch", "bf16"))
