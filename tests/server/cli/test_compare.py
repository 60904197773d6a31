"""`roiserve compare`, with each kind of side."""

import json
import shutil

import pytest
from PIL import Image
from typer.testing import CliRunner

from roiserve.cli.main import app
from roiserve.core.errors import DataError
from roiserve_client import Client, Error
from testing import seeded
from testing.server_process import roiserve_here

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(3):
        seeded.photo(128, 96, seed).save(folder / f"{seed + 10}.png")
    return folder


@pytest.fixture(scope="module")
def coco_rows(server, photos, tmp_path_factory):
    file = tmp_path_factory.mktemp("results") / "results.json"
    with Client(server.address) as client:
        client.detect_folder(photos, min_score=client.list_models()[0].min_score, coco=file)
    return json.loads(file.read_text())


def compare(*arguments):
    result = CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout


def saved(content, path, encoding="utf-8"):
    path.write_text(json.dumps(content), encoding)
    return path


@pytest.mark.slow
def test_a_model_agrees_with_its_server_and_not_with_another_model(server, model_folder, photos):
    status, output = compare(model_folder, server.address, photos)
    assert status == 0
    assert "They agree" in output
    status, output = compare(
        f"{server.address}/seeded", f"{server.address}/second", photos, "--json"
    )
    report = json.loads(output)
    assert (status, report["agrees"], report["matched"]) == (1, False, 0)
    assert report["classes"]["only"]["extra"] == report["extra"] > 0
    with pytest.raises(Error, match="no model is named 'third'"):
        compare(server.address, f"{server.address}/third", photos)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_results_are_a_side(server, coco_rows, photos, tmp_path, encoding):
    file = saved(coco_rows, tmp_path / "results.json", encoding)
    status, output = compare(file, server.address, photos, "--json")
    assert status == 0
    assert json.loads(output)["matched"] > 20


def test_the_report_names_the_class_and_the_photo_and_draws_it(server, coco_rows, photos, tmp_path):
    lost = next(row for row in coco_rows if row["image_id"] == 11)
    file = saved([row for row in coco_rows if row is not lost], tmp_path / "results.json")
    status, output = compare(server.address, file, photos, "--json", "--draw", tmp_path / "worst")
    report = json.loads(output)
    assert (status, report["missing"], report["extra"]) == (1, 1, 0)
    assert report["classes"][seeded.LABELS[lost["category_id"] - 1]]["missing"] == 1
    assert [one["file"] for one in report["worst_photos"]] == [str(photos / "11.png")]
    with Image.open(tmp_path / "worst/01-11.jpg") as drawn:
        assert drawn.width > drawn.height
    assert "11.png: " in compare(server.address, file, photos)[1]


def test_a_data_set_explains_the_ids_of_its_results(server, coco_rows, photos, tmp_path):
    rows = [
        x | {"image_id": 3 * x["image_id"], "category_id": 7 * x["category_id"]} for x in coco_rows
    ]
    file = saved(rows, tmp_path / "results.json")
    with pytest.raises(DataError, match=r"image ids are not the photos' names.*--annotations"):
        compare(file, server.address, photos)
    images = [{"id": 3 * number, "file_name": f"val\\{number}.png"} for number in (10, 11, 12)]
    for names in (seeded.LABELS, [f"other {name}" for name in seeded.LABELS]):
        categories = [{"id": 7 * n, "name": name} for n, name in enumerate(names, 1)]
        data_set = saved({"images": images, "categories": categories[::-1]}, tmp_path / "val.json")
        assert compare(file, server.address, photos, "--annotations", data_set)[0] == 0


def test_the_json_of_detect_is_a_side(server, coco_rows, photos, tmp_path):
    lowest = min(row["score"] for row in coco_rows) + 0.01
    flags = ["--json", "--server", server.address, f"--min-score={lowest}"]
    (file := tmp_path / "before.json").write_text(roiserve_here("detect", photos, *flags))
    assert compare(file, server.address, photos, f"--min-score={lowest}")[0] == 0
    assert compare(file, file, photos)[0] == 0
    entries = json.loads(file.read_text())
    entries[0] = {"file": entries[0]["file"], "error": "it failed", "code": "INTERNAL"}
    status, output = compare(file, saved(entries, tmp_path / "after.json"), photos)
    assert status == 1
    assert "only one side has an answer" in output


def test_a_photo_that_neither_side_can_read_is_left_out(server, photos, tmp_path, caplog):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "notes.jpg").write_text("words")
    assert compare(server.address, server.address, folder)[0] == 0
    assert "notes.jpg" in caplog.text


def test_two_recordings_need_one_way_of_naming_their_classes(photos, tmp_path):
    row = {"image_id": 10, "bbox": [0, 0, 5, 5], "score": 0.9}
    images = [{"id": number, "file_name": f"{number}.png"} for number in (10, 11, 12)]
    source = {"info": {"framework": "detectron2"}, "images": images}
    a = saved(source | {"annotations": [row | {"category_id": 1}]}, tmp_path / "a.json")
    b = saved([row | {"category_id": 7}], tmp_path / "b.json")
    with pytest.raises(DataError, match="Pass --annotations to name them"):
        compare(a, b, photos)
    categories = [{"id": 7, "name": "dog"}, {"id": 3, "name": "cat"}]
    data_set = saved({"images": images, "categories": categories}, tmp_path / "val.json")
    assert compare(a, b, photos, "--annotations", data_set)[0] == 0


ROW = {"image_id": 10, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.9}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([ROW | {"category_id": 99}], "no class is known for its category 99"),
        ([ROW | {"score": float("nan")}], "score: Input should be a finite number"),
        ([ROW | {"bbox": [1, 2]}], "bbox"),
        ([ROW | {"keypoints": [1, 2]}], "three numbers each"),
        ([ROW | {"segmentation": {"size": [4, 4], "counts": [3, 4]}}], "do not add up"),
        ({"images": [], "annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}, "Field required"),
        ([3], "cannot use"),
        ("words", "not a file of recorded answers"),
    ],
)
def test_a_bad_recording_is_explained(server, photos, tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        compare(saved(content, tmp_path / "bad.json"), server.address, photos)
