"""An import's class names and category ids come from evidence, and names may repeat."""

import hashlib
import json
import pickle

import pytest
import torch
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

import roiserve as package
from roiserve.convert.importers.labels import choose_labels
from roiserve.spec import RcnnSpec
from roiserve.spec.coco import COCO_IDS, COCO_NAMES, are_coco_names
from roiserve_client import Error
from testing.checkpoints import DETECTRON2, changed, import_saved, state_dict
from testing.server_process import roiserve_here as roiserve
from testing.source_models import SMALL_FLAGS, photo

PRETRAINED_MODELS = FasterRCNN_ResNet50_FPN_Weights.COCO_V1
SLOTS = PRETRAINED_MODELS.meta["categories"]


def ids_by_name(fields):
    spec = RcnnSpec.model_validate(fields)
    return dict(zip(spec.labels, spec.coco_ids, strict=True))


def assert_cocos(fields):
    ids = ids_by_name(fields)
    assert len(ids) == 80
    assert all(SLOTS[number] == name.replace("_", " ") for name, number in ids.items())


def test_cocos_table_is_torchvisions():
    assert tuple(SLOTS[number] for number in COCO_IDS) == COCO_NAMES
    assert not are_coco_names(sorted(COCO_NAMES))
    assert are_coco_names(["person", "bicycle", "car", "motorbike", "aeroplane", *COCO_NAMES[5:]])


@pytest.mark.parametrize(
    ("origin", "classes", "first"),
    [("detectron2", 80, "0"), ("mmdetection", 80, "0"), ("torchvision", 90, "1")],
)
def test_a_count_is_no_evidence(tmp_path, origin, classes, first):
    fields, printed = import_saved(tmp_path, state_dict(origin, classes))
    assert (fields["labels"][0], len(fields["labels"])) == (first, classes)
    assert fields["category_ids"] == []
    assert "or the word coco" in printed


def test_the_user_may_name_coco(tmp_path):
    assert_cocos(import_saved(tmp_path, state_dict("detectron2", 80), "--labels=coco")[0])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [80, 90])
def test_torchvisions_head_may_have_cocos_gaps_or_not(tmp_path, classes):
    weights = state_dict("torchvision", classes)
    weights["roi_heads.box_predictor.cls_score.bias"][classes] += 6
    photo(113, 150).save(tmp_path / "a.png")
    flags = ("--labels=coco", "--check", tmp_path / "a.png", *SMALL_FLAGS)
    fields, printed = import_saved(tmp_path, weights, *flags)
    assert_cocos(fields)
    assert "toothbrush" in printed


@pytest.mark.parametrize(
    "meta",
    [
        {"CLASSES": tuple(name.replace(" ", "_") for name in COCO_NAMES)},
        {"cfg": "model = dict()\ntest_dataloader = dict(dataset=dict(type='CocoDataset'))"},
    ],
)
def test_mmdetections_evidence(tmp_path, meta):
    checkpoint = {"meta": meta, "state_dict": state_dict("mmdetection", 80)}
    fields, _ = import_saved(tmp_path, checkpoint)
    assert_cocos(fields)
    assert_cocos(fields | {"category_ids": []})  # as in a folder from an earlier release


@pytest.mark.parametrize(("dataset", "first"), [("coco_2017_train", "person"), ("coco_mine", "0")])
def test_detectron2s_data_set(tmp_path, dataset, first):
    config = changed(DETECTRON2, "DATASETS.TRAIN", [dataset])
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert import_saved(tmp_path, state_dict("detectron2", 80))[0]["labels"][0] == first


def test_detectron2s_zoo(tmp_path):
    checkpoint = {"model": state_dict("detectron2", 80), "__author__": "Detectron2 Model Zoo"}
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(checkpoint))
    roiserve("import", tmp_path / "x.pkl", "--out", tmp_path / "out")
    assert_cocos(json.loads((tmp_path / "out/model.json").read_text()))


def test_torchvisions_own_file_is_known_by_its_digest(tmp_path, monkeypatch):
    torch.save(state_dict("torchvision", 90), tmp_path / "renamed.pth")
    digest = hashlib.sha256((tmp_path / "renamed.pth").read_bytes()).hexdigest()
    monkeypatch.setattr(
        PRETRAINED_MODELS.value, "url", PRETRAINED_MODELS.url.replace("258fb6c6", digest[:8])
    )
    roiserve("import", tmp_path / "renamed.pth", "--out", tmp_path / "out")
    assert_cocos(json.loads((tmp_path / "out/model.json").read_text()))


@pytest.mark.parametrize(
    ("stored", "background_first", "expected"),
    [
        (["a", "b"], False, ("a", "b", "2", "3")),
        (["a", "b"], True, ("a", "b", "3", "4")),
        (["__background__", "a", "b"], True, ("a", "b", "3", "4")),
        (["background", "a", "b"], False, ("background", "a", "b", "3")),
        (["a", "b", "c", "d", "bg"], False, ("a", "b", "c", "d")),
        (COCO_NAMES, False, ("0", "1", "2", "3")),
    ],
)
def test_stored_names_come_first(stored, background_first, expected):
    assert choose_labels(4, None, {"stored": stored}, background_first).names == expected


def test_spare_classes_after_cocos_take_none_of_its_ids():
    assert choose_labels(82, None, {"": COCO_NAMES}, False).category_ids == (*COCO_IDS, 91, 92)


@pytest.fixture(scope="module")
def with_repeats(tmp_path_factory):
    """A folder with a photo and a model, two of whose three classes are named mouse."""
    folder = tmp_path_factory.mktemp("repeats")
    (folder / "labels").write_text("mouse\ncat\nmouse")
    import_saved(folder, state_dict("torchvision", 3), "--labels", folder / "labels", *SMALL_FLAGS)
    (folder / "data").mkdir()
    photo(113, 150).save(folder / "data/7.png")
    return folder


@pytest.fixture(scope="module")
def model(with_repeats):
    with package.load(with_repeats / "out", "cpu", "fp32") as loaded:
        yield loaded


def write_annotations(path, categories, objects=()):
    """`objects` has each one's category id and corners."""
    coco = {
        "images": [{"id": 1, "file_name": "7.png", "width": 150, "height": 113}],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
        "annotations": [
            {"id": n, "image_id": 1, "category_id": number, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for n, (number, (x1, y1, x2, y2)) in enumerate(objects, 1)
        ],
    }
    path.write_text(json.dumps(coco))
    return path


@pytest.mark.slow
def test_a_filter_takes_every_class_of_a_name(with_repeats, model):
    result = model.detect(with_repeats / "data/7.png", min_score=0.05, labels=["mouse"])
    assert {(one.label, one.class_id) for one in result.detections} == {("mouse", 0), ("mouse", 2)}


@pytest.mark.parametrize(
    ("categories", "in_use", "expected"),
    [
        (None, [], {0: 1, 2: 3}),
        ({9: "mouse", 5: "cat", 4: "mouse"}, [], {0: 4, 2: 9}),
        ({6: "mouse"}, [], {0: 6, 2: 6}),
        ({0: "mouse", 1: "mouse", 2: "mouse"}, [1, 2], {0: 1, 2: 2}),
    ],
)
def test_coco_results_go_by_class(with_repeats, model, tmp_path, categories, in_use, expected):
    objects = [(number, (0, 0, 9, 9)) for number in in_use]
    annotations = categories and write_annotations(tmp_path / "a.json", categories, objects)
    options = {"labels": ["mouse"], "coco": tmp_path / "r.json", "annotations": annotations}
    (result,) = model.detect_folder(with_repeats / "data/7.png", min_score=0.05, **options).values()
    written = [row["category_id"] for row in json.loads((tmp_path / "r.json").read_text())]
    assert written == [expected[one.class_id] for one in result.detections]
    assert set(written) == set(expected.values())


def test_categories_that_cannot_be_told_apart_are_refused(with_repeats, model, tmp_path):
    objects = [(number, (0, 0, 9, 9)) for number in (1, 2, 3)]
    path = write_annotations(tmp_path / "a.json", dict.fromkeys((1, 2, 3), "mouse"), objects)
    with pytest.raises(Error, match="3 categories named 'mouse', but the model has 2"):
        model.detect_folder(with_repeats / "data/7.png", coco=tmp_path / "r.json", annotations=path)


def test_eval_scores_the_classes_of_one_name_together(with_repeats, model):
    found = model.detect(with_repeats / "data/7.png", min_score=0.05, labels=["mouse"]).detections
    objects = [(1 + one.class_id, one.box) for one in found]
    write_annotations(with_repeats / "data/test.json", {1: "mouse", 3: "mouse"}, objects)
    arguments = (with_repeats / "out", with_repeats / "data", "--json", "--precision=fp32")
    assert json.loads(roiserve("eval", *arguments))["coco50"]["ap"] == {"mouse": pytest.approx(100)}
