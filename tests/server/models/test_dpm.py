import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou

from roiserve.convert.importers.dpm import voc_release5
from roiserve.core.errors import ModelError
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode_file
from roiserve.training.datasets import read_dataset
from roiserve.training.voc_eval import average_precisions
from roiserve_client import Client
from roiserve_ops import hog
from testing import seeded, source_models
from testing.ops import references
from testing.server_process import roiserve_here, running_server

ANCHORS = [(0, 0), (2, 5)]  # x and y, in a window of 6 rows and 4 columns


def imported(source, tmp_path, *flags, device="cpu"):
    roiserve_here("import", source, "--out", tmp_path / "it", *flags)
    return open_engine(str(tmp_path / "it"), device)


def save_mat(path, fields):
    from scipy.io import savemat  # here, so that `make gpu-check` can collect tests without it

    savemat(path, fields)


def planes(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1).float()


def template(features):
    """A filter that answers its own patch with 1."""
    centred = features - features.mean((0, 1))
    return (centred / (centred * features).sum()).double().numpy()


@pytest.fixture(scope="module")
def scene():
    """A picture, and the filters of its patch from 40, 24 to 72, 72."""
    blobs = np.random.default_rng(0).integers(256, size=(16, 20, 3), dtype=np.uint8)
    picture = Image.fromarray(blobs).resize((160, 128), Image.Resampling.BICUBIC)
    coarse, fine = (
        torch.nn.functional.pad(references.hog(planes(picture), cell).permute(1, 2, 0), (0, 1))
        for cell in (8, 4)
    )
    parts = [template(fine[5 + y :, 9 + x :][:6, :6]) for x, y in ANCHORS]
    return picture, template(coarse[2:8, 4:8]), parts


@pytest.fixture
def xml(scene, tmp_path):
    def listed(name, items):
        return f"<{name}>{''.join(f'<_>{item}</_>' for item in items)}</{name}>"

    def matrix(values):
        return f"<rows>{len(values)}</rows><data>{' '.join(map(str, values.flat))}</data>"

    numbers = {"SBin": 8, "NumFeatures": 32, "Interval": 3, "ScoreThreshold": -0.5}
    fields = [
        *(f"<{k}>{v}</{k}>" for k, v in (numbers | {"Bias": -2.25, "NumParts": 2}).items()),
        listed("RootFilters", [matrix(scene[1])]),
        listed("PartFilters", map(matrix, scene[2])),
        listed("Anchor", (f"{x} {y}" for x, y in ANCHORS)),
        listed("Deformation", ["0.05 0.01 0.05 0"] * 2),
        listed("LocationWeight", ["0 0.25 0"]),
    ]
    (tmp_path / "patch.xml").write_text(f"<opencv_storage>{''.join(fields)}</opencv_storage>")
    return tmp_path / "patch.xml"


@pytest.fixture
def mat(scene, tmp_path):
    """The same star and its mirror, with a regression that moves three edges, two by a part."""

    def cells(items):
        array = np.empty(len(items), object)
        for index, item in enumerate(items):
            array[index] = item
        return array

    weights = [scene[1], *scene[2], [1e3, 0, 1e3, 0], [0.05, 0.01, 0.05, 0], 0.0, [0.0] * 3, -0.2]
    free = {"offset": {"blocklabel": 6}, "loc": {"blocklabel": 7}}
    filters, movers, stars = [], [], []
    for flip in (0, 1):
        for index, values in enumerate(weights[:3]):
            filters.append({"blocklabel": index + 1, "size": values.shape[:2], "flip": flip})
            costs = {"blocklabel": 5 if index else 4, "flip": flip}
            movers.append(free | {"rhs": 7 + len(filters), "def": costs})
        anchors = [(0, 0, 0), *((2 - x if flip else x, y, 1) for x, y in ANCHORS)]
        window = {"detwindow": (6, 4), "shiftwindow": (0, 0), "anchor": cells(anchors)}
        stars.append(
            free | window | {"rhs": np.arange(2, 5) + 3 * flip, "offset": {"blocklabel": 8}}
        )
    _, _, first_x, _, _, second_y, one = np.eye(7)
    fit = {"x1": first_x / 2, "y1": 0 * one, "x2": one * 10 / 31, "y2": second_y / 2}
    model = {
        **{"class": "patch", "type": "M", "start": 1, "sbin": 8, "interval": 3, "thresh": -1.0},
        "features": {"bias": 10, "extra_octave": 0},
        "blocks": cells([{"w": np.ravel(values, order="F")} for values in weights]),
        "filters": cells(filters),
        "symbols": cells([{"filter": max(0, number - 7)} for number in range(1, 14)]),
        "rules": cells([cells(stars), *movers]),
        "bboxpred": cells([fit, fit]),
    }
    save_mat(tmp_path / "patch.mat", {"model": model})
    return tmp_path / "patch.mat"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_made_from_a_patch_finds_it_at_two_sizes(scene, xml, tmp_path, device):
    engine, picture = imported(xml, tmp_path, device=device), scene[0]
    best = source_models.answers_of(engine, picture)[0][0]
    assert (best.label, best.box) == ("patch", [40, 24, 72, 72])
    assert best.score == pytest.approx(torch.tensor(3 - 2.0).sigmoid().item(), abs=1e-4)
    doubled = picture.resize((320, 256), Image.Resampling.NEAREST)
    assert source_models.answers_of(engine, doubled)[0][0].box == [80, 48, 144, 144]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mirrored_component_finds_the_mirror_and_boxes_are_corrected(
    scene, mat, tmp_path, device
):
    engine, picture = imported(mat, tmp_path, device=device), scene[0]
    mirrored = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    (plain, *_), (mirror, *_) = source_models.answers_of(engine, picture, mirrored)
    # The first part's centre is 4 pixels left of the window's, and the second's 8 below.
    assert plain.box == pytest.approx([38, 24, 82, 76], abs=1e-3)
    assert mirror.box == pytest.approx([90, 24, 130, 76], abs=1e-3)
    assert mirror.score == pytest.approx(plain.score, abs=0.01)


def test_a_larger_image_has_room_for_more_objects(scene, xml, tmp_path, monkeypatch):
    monkeypatch.setattr("roiserve.models.dpm.detector._MIN_CANDIDATES", 1)
    tiled = Image.fromarray(np.tile(np.array(scene[0]), (8, 12, 1)))
    (found,) = source_models.answers_of(imported(xml, tmp_path), tiled)
    corners = {(40 + 160 * x, 24 + 128 * y) for x in range(12) for y in range(8)}
    assert corners <= {(round(one.box[0]), round(one.box[1])) for one in found}


def test_mirrored_features_are_the_mirrors_features():
    image = 255 * torch.rand(3, 32, 48)
    expected = hog(image, 8).flip(2)[voc_release5._MIRRORED[:-1]]
    torch.testing.assert_close(hog(image.flip(2), 8), expected)


def test_it_is_served_at_any_size(scene, xml, tmp_path):
    imported(xml, tmp_path)
    with running_server(tmp_path / "it") as server, Client(server.address) as client:
        sizes = [(1, 1), (39, 39), (40, 40), (3000, 45), (41, 500), (2600, 300)]
        *others, found = client.detect_batch([*(seeded.photo(*size) for size in sizes), scene[0]])
        assert [(one.width, one.height) for one in others] == sizes
        assert (found.detections[0].box, found.batch_size) == ((40, 24, 72, 72), 1)
        assert server.metric("roiserve_stage_duration_seconds_count", stage="filters") > 0


def test_it_finds_what_opencv_finds(shared, tmp_path):
    engine = imported(shared / "dpm" / "inriaperson.xml", tmp_path)
    for photo, answer in json.loads((shared / "dpm" / "expected.json").read_text())[
        "images"
    ].items():
        (found,) = engine.run([decode_file(shared / "dpm" / photo, engine.sizing)]).instances
        expected = [one for one in answer["detections"] if one["score"] > 0]
        assert sum(one.score > 0.5 for one in found) == len(expected)
        for ours, theirs in zip(found, expected, strict=False):
            box = box_convert(torch.tensor([theirs["xywh"]]), "xywh", "xyxy")
            assert box_iou(box, torch.tensor([ours.box])) > 0.8
            assert torch.tensor(ours.score).logit() == pytest.approx(theirs["score"], abs=0.05)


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
    photos = [one for one in read_dataset(shared / "voc").test if label in one.labels][:20]
    answers = (engine.run([one.decode(engine.sizing)]).instances[0] for one in photos)
    assert average_precisions(photos, answers)[label] > {"car": 70, "person": 38}[label]


def test_a_very_low_threshold_becomes_the_least_score(xml, tmp_path):
    xml.write_text(xml.read_text().replace("<ScoreThreshold>-0.5", "<ScoreThreshold>-10"))
    assert imported(xml, tmp_path).spec.thresholds.min_score == 0.001


def test_what_a_dpm_cannot_do_is_explained(xml, tmp_path):
    imported(xml, tmp_path)
    with pytest.raises(ModelError, match="has no ONNX form"):
        roiserve_here("export", tmp_path / "it", "--out", tmp_path / "graph")
    with pytest.raises(ModelError, match="fp32 only"):
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions("torch", "bf16"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("</opencv_storage>", "", "is not XML"),
        ("Anchor>", "stages>", "has no <Anchor>"),
        ("<NumParts>2", "<NumParts>3", "do not add up"),
        ("<_>2 5</_>", "<_>2 9</_>", "outside its component's window"),
        ("<rows>6", "<rows>7", "do not fit together"),
        ("<SBin>8", "<SBin>x", "<SBin> must hold numbers"),
        ("<Interval>3", "<Interval>", "<Interval> must hold one number"),
        ("0.05 0.01", "nan 0.01", "costs are damaged"),
    ],
)
def test_a_damaged_file_is_explained(xml, tmp_path, old, new, cause):
    xml.write_text(xml.read_text().replace(old, new))
    with pytest.raises(ModelError, match=cause):
        imported(xml, tmp_path)


def test_another_mat_file_is_explained(mat, tmp_path):
    mat.write_bytes(mat.read_bytes()[:3000])
    with pytest.raises(ModelError, match="damaged, or not a MATLAB file"):
        imported(mat, tmp_path)
    save_mat(mat, {"model": {"rootfilters": 1}})
    with pytest.raises(ModelError, match="Earlier releases"):
        imported(mat, tmp_path)
