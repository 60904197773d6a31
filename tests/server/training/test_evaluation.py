import json
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from roiserve.core.errors import DataError
from roiserve.core.images import Size
from roiserve.core.instances import Detection
from roiserve.training.coco_eval import coco_box_ap
from roiserve.training.datasets import LabelledImage
from roiserve.training.operating_points import best_f1_point, operating_point
from roiserve.training.voc_eval import ClassMatches, average_precisions
from testing.seeded import LABELS
from testing.server_process import roiserve, roiserve_here
from testing.squares import OBJECT, write_squares

pytestmark = pytest.mark.usefixtures("seeded_hub")


def photo_of(boxes, labels, difficult=(), crowd=()):
    flags = (np.isin(np.arange(len(boxes)), marked) for marked in (difficult, crowd))
    return LabelledImage(Path(), Size(100, 100), np.array(boxes, np.float32), labels, *flags)


def test_average_precision_follows_the_voc_2007_rule():
    boxes = [[x, 0, x + 10, 10] for x in (0, 20, 40, 60, 80)]
    photo = photo_of(boxes, ("cat", "cat", "cat", "cat", "dog"), difficult=[3])
    answer = [
        Detection("cat", 0.95, (60, 0, 70, 10)),  # on a difficult object: ignored
        Detection("cat", 0.9, (0, 0, 10, 10)),  # a hit: precision 1 at recall 1/3
        Detection("cat", 0.8, (0, 0, 10, 9)),  # a second box on the same object
        Detection("cat", 0.7, (80, 0, 90, 10)),  # the wrong class
        Detection("cat", 0.6, (20, 0, 30, 6)),  # a hit: precision 1/2 at recall 2/3
        Detection("cat", 0.5, (40, 0, 50, 4)),  # too little overlap
    ]
    cat = 100 * mean([1] * 4 + [0.5] * 3 + [0] * 4)
    assert average_precisions([photo], [answer]) == pytest.approx({"cat": cat, "dog": 0})


def test_both_rules_ignore_boxes_in_a_crowd():
    boxes = [[10, 10, 20, 20], [50, 50, 99, 99], [30, 0, 40, 9]]
    photo = photo_of(boxes, ("cat", "cat", "dog"), crowd=[1])
    answer = [Detection("cat", 0.9, (60, 60, 70, 70)), Detection("cat", 0.8, (10, 10, 20, 17.2))]
    assert average_precisions([photo], [answer]) == {"cat": 100, "dog": 0}
    by_coco = coco_box_ap([photo], [answer])  # an IoU of 0.72 passes 5 of the 10 thresholds
    assert by_coco == {"cat": pytest.approx((50, 100, 0)), "dog": (0, 0, 0)}
    assert coco_box_ap([photo], [[]])["cat"] == (0, 0, 0)


def test_a_server_scores_as_the_model_does_in_process(model_folder, server, client, tmp_path):
    data = write_squares(tmp_path, test=3)
    for path in (data / "JPEGImages").iterdir():  # some of the model's own boxes are the truth
        found = client.detect(path, min_score=0.01).detections[::3]
        objects = "".join(OBJECT.format(one.label, *one.box) for one in found)
        (data / f"Annotations/{path.stem}.xml").write_text(f"<annotation>{objects}</annotation>")
    here = json.loads(roiserve("eval", model_folder, data, "--json", "--precision=fp32").stdout)
    printed = roiserve("eval", "seeded", data, "--server", server.address).stdout
    *table, _, advice = printed.splitlines()
    assert "--min-score=red:" in advice
    assert 10 < here["map"] < 100
    means = [part["map"] for part in (here, here["coco"], here["coco50"], here["coco75"])]
    assert table[-1].split() == ["mAP", "on", "3", "photos", *(f"{x:.1f}" for x in means)]
    assert [line.split()[0] for line in table[1:-1]] == list(here["ap"])
    assert "has seeded, second" in roiserve("eval", "x", data, "--server", server.address).stderr


def test_a_photo_that_cannot_be_run_as_asked_ends_the_evaluation(model_folder, server, tmp_path):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "large.png")
    (tmp_path / "large.xml").write_text(
        f"<annotation>{OBJECT.format(LABELS[0], 1, 1, 50, 50)}</annotation>"
    )
    for model in ([model_folder], ["seeded", "--server", server.address]):
        with pytest.raises(DataError, match=r"large\.png: tile=32 cuts .* the limit is 2,000"):
            roiserve_here("eval", *model, tmp_path, "--tile=32")


def test_labels_that_are_not_the_models_are_shown_beside_its_own(server, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    (tmp_path / "a.xml").write_text(f"<annotation>{OBJECT.format('cat', 1, 1, 9, 9)}</annotation>")
    with pytest.raises(DataError, match="Theirs are 'cat', and the model's are 'blue', 'green'"):
        roiserve_here("eval", "seeded", tmp_path, "--server", server.address)


def test_eval_warns_of_training_photos(model_folder, tmp_path):
    data = write_squares(tmp_path, val=3)
    (data / "ImageSets/Main/trainval.txt").write_text("val1\nval2")
    assert "2 of these 3 photos are in the training" in roiserve("eval", model_folder, data).stderr


def test_operating_points_match_a_search_over_every_threshold():
    random = np.random.default_rng(0)
    for _ in range(30):
        scores = random.integers(1, 40, 30) / 40
        hits = random.random(30) < scores
        matches = ClassMatches(int(hits.sum()) + 2, scores.tolist(), hits.tolist())
        f1s = [
            200 * hits[scores >= at].sum() / ((scores >= at).sum() + matches.objects)
            for at in scores
        ]
        assert best_f1_point(matches, 0.01).f1 == pytest.approx(max(f1s))
    matches = ClassMatches(4, [0.9, 0.41, 0.3, 0.2], [False, True, True, False])
    assert best_f1_point(matches, 0.01) == pytest.approx((0.25, 200 / 3, 50, 400 / 7))
    assert operating_point(matches, 0.95) == (0.95, None, 0, 0)
    assert best_f1_point(ClassMatches(1, [0.9], [False]), 0.01) is None


def test_coco_precisions_match_one_run_of_the_library_on_all_classes():
    random, names = np.random.default_rng(0), ("a", "b", "c")
    photos, answers, truths, guesses = [], [], [], []
    for image in range(12):
        boxes = random.uniform((0, 0, 50, 50), (40, 40, 99, 99), (2, 4)).astype(np.float32)
        classes = random.integers(3, size=2).tolist()
        photos.append(photo_of(boxes, tuple(names[one] for one in classes)))
        answers.append([])
        for (x1, y1, x2, y2), own in zip(boxes.tolist(), classes, strict=True):
            entry = {"image_id": image, "category_id": own, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            truths.append(entry | {"id": len(truths) + 1, "iscrowd": 0, "area": 1})
            for guess in (own, int(random.integers(3))):
                score, left = random.random(), x1 + random.uniform(0, 9)
                answers[-1].append(Detection(names[guess], score, (left, y1, x2, y2)))
                bbox = [left, y1, x2 - left, y2 - y1]
                guesses.append(entry | {"category_id": guess, "score": score, "bbox": bbox})
    index = COCO()
    index.dataset = {"info": {}, "annotations": truths, "images": [{"id": i} for i in range(12)]}
    index.dataset["categories"] = [{"id": i} for i in range(3)]
    index.createIndex()
    library = COCOeval(index, index.loadRes(guesses), "bbox")
    for step in (library.evaluate, library.accumulate, library.summarize):
        step()
    ours = coco_box_ap(photos, answers).values()
    assert np.mean(list(ours), axis=0) == pytest.approx(100 * library.stats[:3])


def test_eval_helps_to_choose_a_threshold_and_draws_the_worst_photos(
    server, client, tmp_path, caplog
):
    data, drawn = write_squares(tmp_path / "data", test=4), tmp_path / "drawn"
    for path in (data / "JPEGImages").iterdir():
        found = client.detect(path, min_score=0.01).detections
        weak = [one for one in found if one.score < 0.5][:: 1 + (path.stem == "test2")]
        objects = "".join(OBJECT.format(one.label, *one.box) for one in weak)
        (data / f"Annotations/{path.stem}.xml").write_text(f"<annotation>{objects}</annotation>")
    cut = data / "JPEGImages/test3.jpg"
    cut.write_bytes(cut.read_bytes()[:-100])
    command = ["eval", "seeded", data, "--server", server.address, "--json", "--draw", drawn]
    drawn.mkdir()
    (drawn / "01-mine.jpg").write_text("a user's file")
    with pytest.raises(DataError, match=r"could overwrite .*01-mine\.jpg"):
        roiserve_here(*command)
    (drawn / "01-mine.jpg").rename(drawn / "mine.jpg")

    for _ in range(2):
        report = json.loads(roiserve_here(*command))
    assert report["photos"] == 3
    for point in report["operating_points"].values():
        assert point["default"]["threshold"] == 0.5 > point["best"]["threshold"]
        assert point["default"]["recall"] < 50 < point["best"]["recall"]
    assert "the default min_score of 0.5 finds few objects" in caplog.text
    assert "test3.jpg: left out, since the image is damaged or truncated" in caplog.text
    assert Image.open(drawn / "01-test2.jpg").size == (2 * 640 + 8, 480 + 32)
    assert (drawn / "mine.jpg").exists()
