"""Text from other systems, and folders with a bad file."""

from contextlib import suppress

import pytest

from roiserve.core.errors import DataError
from roiserve.training.datasets import read_dataset
from testing.label_files import (
    BOM,
    BOX,
    IMAGE,
    NAMES,
    YOLO,
    coco,
    labelme,
    only_image,
    shape,
    voc,
    write,
)
from testing.mutations import mutations

LABELME = labelme(shape("rectangle", BOX[2:], BOX[:2]))
GOOD = {"a.xml": voc(BOX), "a.json": LABELME, "all.json": coco("a.jpg"), "a.txt": YOLO}


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": voc(["10,5", 20, 60, "45,25"])},
        {"a.txt": YOLO.replace(".", ","), "classes.txt": NAMES},
        {"a.json": coco("a.jpg", bbox=["10,5", "20", "49,5", "25,25"])},
        {"a.xml": voc(BOX).removeprefix(BOM).encode("utf-16")},
        {"a.json": coco("a.jpg").removeprefix(BOM).encode("utf-16")},
        {"a.json": LABELME.encode("utf-16")},
        {"a.txt": YOLO, "data.yaml": "names: [no, café cat]".encode("utf-16")},
        {"a.xml": voc(BOX)[1:].replace('"1.0"', '"1.0" encoding="cp1252"').encode("cp1252")},
        {
            "a.txt": YOLO,
            "classes.txt": "café cat\nno",
            "notes.json": '{"categories": [{"id": 1, "name": "café cat"}]}',
        },
    ],
    ids=lambda files: "+".join(files),
)
def test_text_from_other_systems_reads_alike(tmp_path, caplog, files):
    image = only_image(tmp_path, files)
    assert (image.labels, image.boxes.tolist()) == (("café cat",), [pytest.approx(BOX)])
    assert "warning" not in caplog.text


@pytest.mark.parametrize(
    ("good", "bad", "content", "cause"),
    [
        ("a.xml", "b.xml", voc(BOX)[:-30], "line 1"),
        ("a.xml", "b.xml", "", "empty"),
        ("a.xml", "b.xml", voc(BOX)[1:].encode("cp1252"), "encoding"),
        (
            "a.xml",
            "b.xml",
            '<?xml version="1.0" encoding="XYZ"?><annotation/>',
            "Unsupported encoding",
        ),
        ("a.json", "b.json", LABELME[:-9], "Unterminated string"),
        ("a.json", "b.json", '{"shapes": ' + "[" * 100_000, "nested too deeply"),
        ("a.json", "b.json", labelme({"points": []}), "no 'label'"),
        ("all.json", "more.json", coco("b.jpg")[:-4], "Unterminated string"),
        ("all.json", "more.json", '{"file_name": ' + "[" * 100_000, "nested too deeply"),
        ("a.txt", "b.txt", YOLO.encode("utf-16"), "not UTF-8"),
        ("a.txt", "b.txt", YOLO[1:].encode("utf-16-le"), "not UTF-8"),
        ("a.txt", "b.txt", "1;0,5;0,5;0,2;0,2", "not numbers with spaces between"),
        ("a.txt", "b.txt", None, "No such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_one_bad_file_is_reported_and_left_out(tmp_path, caplog, good, bad, content, cause):
    if content is None:
        (tmp_path / bad).symlink_to("gone")
    files = {good: GOOD[good], "b.jpg": IMAGE, "classes.txt": NAMES}
    image = only_image(tmp_path, files | ({} if content is None else {bad: content}))
    assert image.labels == ("café cat",)
    assert any(str(tmp_path / bad) in line and cause in line for line in caplog.messages)


@pytest.mark.parametrize("name", [*GOOD, "polygons.json", "data.yaml", "train.txt", "notes.json"])
def test_a_mutated_file_is_read_or_explained(tmp_path, name):
    polygons = coco("a.jpg", segmentation=[[10, 20, 60, 20, 60, 45]])
    others = {"data.yaml": "names: {0: no, 1: cat}\ntrain: [.]", "train.txt": "a.jpg\n"}
    others["notes.json"] = '{"categories": [{"id": 1, "name": "cat"}]}'
    whole = (GOOD | others | {"polygons.json": polygons})[name]
    write(tmp_path, {"a.jpg": IMAGE} | ({"a.txt": YOLO} if name in others else {}))
    outcomes = set()
    for text in mutations(whole, 150):
        try:
            data = read_dataset(write(tmp_path, {name: text}))
        except DataError:
            outcomes.add("explained")
            continue
        for image in data.train:
            assert ((image.boxes >= 0) & (image.boxes <= (100, 50, 100, 50))).all()
            for segmentation in filter(None, image.segmentations):
                with suppress(ValueError):
                    assert sum(segmentation.runs(image.size)) == image.size.area
        outcomes.add("read")
    assert outcomes == {"read", "explained"}
