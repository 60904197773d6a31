import json

import pytest
from PIL import Image

from roiserve.core.errors import DataError
from roiserve_client import Error
from testing.seeded import LABELS
from testing.server_process import roiserve_here
from testing.squares import OBJECT, write_squares

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.mark.slow
def test_a_server_scores_as_the_model_does_in_process(model_folder, server, client, tmp_path):
    data = write_squares(tmp_path, test=3)
    for path in (data / "JPEGImages").iterdir():  # some of the model's own boxes are the truth
        found = client.detect(path, min_score=0.01).detections[::3]
        objects = "".join(OBJECT.format(one.label, *one.box) for one in found)
        (data / f"Annotations/{path.stem}.xml").write_text(f"<annotation>{objects}</annotation>")
    here = json.loads(roiserve_here("eval", model_folder, data, "--json", "--precision=fp32"))
    printed = roiserve_here("eval", "seeded", data, "--server", server.address)
    *table, _, advice = printed.splitlines()
    assert "--min-score=red:" in advice
    assert 10 < here["map"] < 100
    means = [part["map"] for part in (here, here["coco"], here["coco50"], here["coco75"])]
    assert table[-1].split() == ["mAP", "on", "3", "photos", *(f"{x:.1f}" for x in means)]
    assert [line.split()[0] for line in table[1:-1]] == list(here["ap"])
    with pytest.raises(Error, match="has seeded, second"):
        roiserve_here("eval", "x", data, "--server", server.address)


def test_an_image_that_cannot_be_run_as_asked_ends_the_evaluation(model_folder, server, tmp_path):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "large.png")
    (tmp_path / "large.xml").write_text(
        f"<annotation>{OBJECT.format(LABELS[0], 1, 1, 50, 50)}</annotation>"
    )
    for model in ([model_folder, "--precision=fp32"], ["seeded", "--server", server.address]):
        with pytest.raises(DataError, match=r"large\.png: tile=32 cuts .* the limit is 2,000"):
            roiserve_here("eval", *model, tmp_path, "--tile=32")


def test_labels_that_are_not_the_models_are_shown_beside_its_own(server, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    (tmp_path / "a.xml").write_text(f"<annotation>{OBJECT.format('cat', 1, 1, 9, 9)}</annotation>")
    with pytest.raises(DataError, match="Theirs are 'cat', and the model's are 'blue', 'green'"):
        roiserve_here("eval", "seeded", tmp_path, "--server", server.address)


def test_eval_warns_of_training_images(model_folder, tmp_path, caplog):
    data = write_squares(tmp_path, val=3)
    (data / "ImageSets/Main/trainval.txt").write_text("val1\nval2")
    roiserve_here("eval", model_folder, data, "--precision=fp32")
    assert "2 of these 3 photos are in the training" in caplog.text


def test_eval_helps_to_choose_a_threshold_and_draws_the_worst_images(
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
