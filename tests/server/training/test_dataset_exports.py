"""What labelling tools really export, text from other systems, and folders with a bad file."""

import base64
import json
import re
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from roiserve.core.errors import DataError
from roiserve.training.datasets import file_index, read_dataset
from testing.label_files import BOM, BOX, NAMES, PHOTO, YOLO, coco, voc, write
from testing.mutations import mutations
from testing.seeded import encode
from testing.server_process import roiserve_here


def labelme(*shapes, **changes):
    fields = {"imagePath": "..\\a.jpg", "imageData": None, "imageHeight": 50, "imageWidth": 100}
    return json.dumps({"version": "5.5.0", "shapes": shapes, **fields, **changes})


def shape(kind, *points, label="café cat", **more):
    return {"label": label, "points": points, "group_id": None, "shape_type": kind, **more}


def only_photo(folder, files):
    (photo,) = read_dataset(write(folder, {"a.jpg": PHOTO} | files)).train
    return photo


LABELME = labelme(shape("rectangle", BOX[2:], BOX[:2]))
GOOD = {"a.xml": voc(BOX), "a.json": LABELME, "all.json": coco("a.jpg"), "a.txt": YOLO}


def test_labelme_shapes_become_boxes_and_masks(tmp_path, caplog):
    bitmap = np.random.default_rng(0).random((9, 12)) < 0.7
    mask = base64.b64encode(encode(Image.fromarray(bitmap))).decode()
    shapes = [
        shape("rectangle", (60, 40), (10, 20)),
        shape("polygon", (0, 0), (10, 0), (10, 10), (0, 10), group_id=1),
        shape("polygon", (20, 0), (30, 0), (30, 10), (20, 10), group_id=1),
        shape("circle", (50, 25), (50, 35), label="ball", group_id=1),
        shape("mask", (70, 30), (81, 38), mask=mask),
        shape("rectangle", (0, 30), (9, 40), label="__ignore__"),
        shape("point", (5, 5)),
    ]
    photo = only_photo(tmp_path, {"labels/a.json": labelme(*shapes)})
    boxes = [[10, 20, 60, 40], [0, 0, 30, 10], [40, 15, 60, 35], [70, 30, 82, 39], [0, 30, 9, 40]]
    np.testing.assert_allclose(photo.boxes, boxes, atol=1e-4)
    assert photo.crowd.tolist() == [False] * 4 + [True]
    assert photo.segmentations[0] is None
    parts, ball, painted = (
        coco_masks.decode(one.rle(photo.size)) for one in photo.segmentations[1:4]
    )
    assert (parts.sum(), ball.sum()) == (200, pytest.approx(314, abs=8))
    assert painted.sum() == bitmap.sum()
    assert (painted[30:39, 70:82] == bitmap).all()
    assert [line.split(": ")[-1] for line in caplog.messages if "warning" in line] == [
        "the café cat shape is left out, since a point has no area"
    ]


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
    photo = only_photo(tmp_path, files)
    assert (photo.labels, photo.boxes.tolist()) == (("café cat",), [pytest.approx(BOX)])
    assert "warning" not in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco("a.jpg", bbox=[30, 20, 40, 10], attributes={"rotation": 270})},
        {
            "a.xml": voc([30.0, 20, 70, 30.0001]).replace(
                "</name>",
                "</name><attributes><attribute><name>rotation</name><value>90.0</value>"
                "</attribute></attributes>",
            )
        },
        {
            "a.xml": "<annotation><object><name>cat</name><robndbox><cx>50</cx><cy>25</cy><w>40</w>"
            "<h>10.0001</h><angle>1.570796</angle></robndbox></object></annotation>"
        },
    ],
)
def test_a_turned_box_gives_its_extent(tmp_path, files):
    assert only_photo(tmp_path, files).boxes.tolist() == [pytest.approx([45, 5, 55, 45], abs=1e-3)]


def test_only_cvats_masks_are_not_crowds(tmp_path, caplog):
    mask = {"iscrowd": 1, "segmentation": {"size": [50, 100], "counts": [100, 4900]}}
    cvat = only_photo(tmp_path / "1", {"a.json": coco("a.jpg", **mask, attributes={})})
    assert not cvat.crowd.any()
    assert only_photo(tmp_path / "2", {"a.json": coco("a.jpg", **mask)}).crowd.all()
    assert caplog.text.count("every café cat is marked as a crowd") == 1


@pytest.mark.parametrize(
    ("bbox", "contributor", "box"),
    [
        ([5, 60, 10, 20], "", [5, 60, 15, 80]),
        ([60, 5, 20, 10], "Label Studio", [35, 60, 45, 80]),
        ([5, 5, 10, 20], "Label Studio", [5, 5, 15, 25]),
        ([5, 5, 10, 20], "", [25, 5, 45, 15]),
    ],
)
def test_boxes_on_a_sideways_photo_are_turned_only_if_drawn_so(tmp_path, bbox, contributor, box):
    exif = Image.Exif()
    exif[0x0112] = 6
    document = json.loads(coco("a.jpg", bbox=bbox)[1:]) | {"info": {"contributor": contributor}}
    sideways = encode(Image.new("RGB", (100, 50)), "JPEG", exif=exif)
    photo = only_photo(tmp_path, {"a.jpg": sideways, "a.json": json.dumps(document)})
    assert photo.boxes.tolist() == [box]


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
    files = {good: GOOD[good], "b.jpg": PHOTO, "classes.txt": NAMES}
    photo = only_photo(tmp_path, files | ({} if content is None else {bad: content}))
    assert photo.labels == ("café cat",)
    assert any(str(tmp_path / bad) in line and cause in line for line in caplog.messages)


@pytest.mark.parametrize("layout", ["coco", "voc", "voc by clip", "yolo"])
def test_repeated_names_take_no_more_work_than_their_number(tmp_path, monkeypatch, layout):
    clips = [f"clip{index}" for index in range(150)]
    photos = [
        f"{clip}/images/f.jpg" if "clip" in layout else f"images/{clip}/f.jpg" for clip in clips
    ]
    files = {
        "coco": {"all.json": coco(*(f"{clip}/f.jpg" for clip in clips))},
        "voc": {f"Annotations/{clip}/f.xml": voc(BOX) for clip in clips},
        "voc by clip": {f"{clip}/Annotations/f.xml": voc(BOX) for clip in clips},
        "yolo": {f"labels/{clip}/f.txt": YOLO for clip in clips}
        | {f"labels/{clip}/classes.txt": f"no\n{clip}" for clip in clips}
        | {"train.txt": "\n".join(photos)},
    }[layout]
    calls = []
    for name in ("_normalise", "_part"):
        real = getattr(file_index, name)
        monkeypatch.setattr(
            file_index, name, lambda *given, real=real: calls.append(1) or real(*given)
        )
    data = read_dataset(write(tmp_path, files | dict.fromkeys(photos, PHOTO)))
    assert len(data.train) == len(clips)
    assert layout != "yolo" or all(one.labels == (one.path.parent.name,) for one in data.train)
    assert len(clips) < len(calls) < 30 * len(clips)


@pytest.mark.parametrize("name", [*GOOD, "polygons.json", "data.yaml", "train.txt", "notes.json"])
def test_a_mutated_file_is_read_or_explained(tmp_path, name):
    polygons = coco("a.jpg", segmentation=[[10, 20, 60, 20, 60, 45]])
    others = {"data.yaml": "names: {0: no, 1: cat}\ntrain: [.]", "train.txt": "a.jpg\n"}
    others["notes.json"] = '{"categories": [{"id": 1, "name": "cat"}]}'
    whole = (GOOD | others | {"polygons.json": polygons})[name]
    write(tmp_path, {"a.jpg": PHOTO} | ({"a.txt": YOLO} if name in others else {}))
    outcomes = set()
    for text in mutations(whole, 150):
        try:
            data = read_dataset(write(tmp_path, {name: text}))
        except DataError:
            outcomes.add("explained")
            continue
        for photo in data.train:
            assert ((photo.boxes >= 0) & (photo.boxes <= (100, 50, 100, 50))).all()
            for segmentation in filter(None, photo.segmentations):
                with suppress(ValueError):
                    assert sum(segmentation.runs(photo.size)) == photo.size.area
        outcomes.add("read")
    assert outcomes == {"read", "explained"}


def test_the_shared_folders_get_their_right_values(shared, spot, caplog):
    def objects(name):
        photos = read_dataset(shared / "inputs/folders" / name).train
        assert not any(photo.crowd.any() for photo in photos)
        return [
            pair
            for one in photos
            for pair in zip(one.labels, one.boxes.round(3).tolist(), strict=True)
        ]

    assert objects("label-studio-portrait") == [
        ("cat", [20, 30, 120, 110]),
        ("dog", [40, 310, 140, 390]),
    ]
    assert objects("cvat-masks") == [("cat", [30, 20, 120, 90]), ("dog", [150, 100, 250, 150])] * 3
    assert objects("cvat-rotated") == [("helmet", [36, 8, 44, 40])]
    data = read_dataset(shared / "inputs/folders/utf16-yaml")
    assert [[one.path.name for one in part] for part in (data.train, data.val)] == [
        ["a.png"],
        ["b.png"],
    ]
    assert "warning" not in caplog.text
    for name in ("label-studio-ids", "labelme-voc", "utf16-yaml", "one-cut-photo"):
        report = json.loads(roiserve_here("eval", spot, shared / "inputs/folders" / name, "--json"))
        assert (report["photos"], report["ap"]) == (1, {"helmet": 100})
    assert re.search(r"b\.jpg: left out, since the image is damaged or truncated", caplog.text)
