"""Labelled folders as CVAT, Label Studio and Roboflow export them."""

import json
import re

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
    voc,
    write,
)
from testing.server_process import roiserve_here

# Each has `a`, with the box, and `b`, with none. Some have a test photo too, which is named `a`
# where the layout allows.
LAYOUTS = {
    "cvat voc": {
        "labelmap.txt": "# label:color_rgb:parts:actions",
        "ImageSets/Main/Train.txt": f"{BOM}day 1/a\r\nb.v2\r\n",
        "ImageSets/Main/Test.txt": "c\n",
        "ImageSets/Main/cat_train.txt": "c -1\n",
        "Annotations/day 1/a.xml": voc(BOX),
        "Annotations/b.v2.xml": voc(),
        "Annotations/c.xml": voc(BOX),
        **dict.fromkeys(["JPEGImages/day 1/a.JPG", "JPEGImages/b.v2.jpeg"], IMAGE),
        **dict.fromkeys(["JPEGImages/c.jpg", "SegmentationClass/c.png"], IMAGE),
    },
    "label studio voc": {
        "Annotations/7.xml": voc(BOX, more="<filename>a.JPG</filename>"),
        "Annotations/b.xml": voc(size=(0, 0), more="<filename>stale.jpg</filename>"),
        **dict.fromkeys(["images/a.JPG", "images/b.png", "__MACOSX/._a.jpg"], IMAGE),
    },
    "roboflow voc": {
        **{"train/a.xml": voc(BOX), "train/b.xml": voc(), "test/a.xml": voc(BOX)},
        **dict.fromkeys(["train/a.jpg", "train/b.jpg", "test/a.jpg"], IMAGE),
    },
    "cvat coco": {
        "annotations/instances_default.json": coco("a.JPG", "b.jpg"),
        "annotations/instances_Test.json": coco("a.JPG"),
        **dict.fromkeys(["images/default/a.JPG", "images/default/b.jpg"], IMAGE),
        "images/Test/a.JPG": IMAGE,
    },
    "label studio coco": {
        "result.json": coco("/../../data/upload/1/a.jpg", "images\\1\\b.jpg"),
        **dict.fromkeys(["images/a.jpg", "images/b.jpg"], IMAGE),
    },
    "roboflow coco": {
        "train/_annotations.coco.json": coco("a.jpg", "b.jpg"),
        "test/_annotations.coco.json": coco("a.jpg"),
        **dict.fromkeys(["train/a.jpg", "train/b.jpg", "test/a.jpg"], IMAGE),
    },
    "cvat yolo": {
        "obj.names": BOM + NAMES,
        "train.txt": "data/obj_train_data/a.JPG\ndata/obj_train_data/b.jpg\n",
        **{"obj_train_data/a.txt": YOLO, "obj_train_data/b.txt": "", "obj_Test_data/a.txt": YOLO},
        **dict.fromkeys(["obj_train_data/a.JPG", "obj_train_data/b.jpg"], IMAGE),
        "obj_Test_data/a.jpg": IMAGE,
    },
    "cvat ultralytics": {
        "data.yaml": "names:\n  0: no\n  1: café cat\npath: .\ntrain: train.txt\n",
        "train.txt": "data/images/train/a.jpg\ndata/images/train/b.jpg\n",
        "labels/train/a.txt": "1 0.105 0.4 0.6 0.5 0.3 0.905\n",  # a polygon
        **dict.fromkeys(["images/train/a.jpg", "images/train/b.jpg"], IMAGE),
    },
    "darknet": {
        "data/obj.names": NAMES,
        **{"data/train.txt": "/x/JPEGImages/a.jpg\n/x/JPEGImages/b.jpg", "data/test.txt": "c  1"},
        **dict.fromkeys(["data/labels/a.txt", "data/labels/c.txt"], YOLO),
        **dict.fromkeys([f"data/JPEGImages/{name}.jpg" for name in "abc"], IMAGE),
        **{"output/metrics.json": "{}\n{}", "output/build.xml": "<a>", "output/args.yaml": ": ["},
    },
    "ultralytics pose, split in its yaml": {
        "data.yaml": "kpt_shape: [1, 2]\nnames: [no, café cat]\ntest: /sets/x/images/holdout",
        **dict.fromkeys(["labels/a.txt", "labels/holdout/a.txt"], YOLO.strip() + " 0.9 0.9"),
        **dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/holdout/a.jpg"], IMAGE),
    },
    "labelimg, with classes in two orders": {
        **{"train/classes.txt": NAMES, "test/classes.txt": "café cat\nno"},
        **dict.fromkeys(["train/a.txt", "test/test1.txt"], YOLO),
        **dict.fromkeys(["train/a.jpg", "train/b.jpg", "test/test1.jpg"], IMAGE),
    },
    "label studio yolo": {
        "classes.txt": NAMES,
        "notes.json": '{"categories": [], "info": {}}',
        "labels/a.txt": YOLO,
        **dict.fromkeys(["images/a.JPG", "images/b.jpg"], IMAGE),
    },
    "roboflow yolo": {
        "data.yaml": f"{BOM}train: ../train/images\nnc: 2\nnames: [no, 'café cat']\n",
        "README.roboflow.txt": "Exported",
        **{"train/labels/a.txt": YOLO, "train/labels/b.txt": "", "test/labels/a.txt": YOLO},
        **dict.fromkeys(["train/images/a.jpg", "train/images/b.jpg", "test/images/a.jpg"], IMAGE),
    },
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_reads_alike(tmp_path, caplog, files):
    data = read_dataset(write(tmp_path, files))
    a, b = sorted(data.train, key=lambda image: image.path.name)
    assert (a.labels, a.size, b.labels) == (("café cat",), (50, 100), ())
    assert a.boxes.tolist() == [pytest.approx(BOX)]
    assert len(data.test) == any(re.search("(?i)test|holdout", name) for name in files)
    assert all(image.labels and image.path != a.path for image in data.test)
    assert "warning" not in caplog.text


def test_a_test_image_is_never_for_training(tmp_path):
    files = {"a.jpg": IMAGE, "train.json": coco("a.jpg"), "test.json": coco("a.jpg")}
    assert not read_dataset(write(tmp_path / "both", files)).train
    assert not read_dataset(write(tmp_path / "test", LAYOUTS["label studio yolo"])).train


def test_images_that_a_list_or_another_layout_names_are_not_lost_silently(tmp_path, caplog):
    files = {"train.txt": "a\nb\nc\ngone", "a.xml": voc(BOX), "b.xml": voc(), "c.txt": YOLO}
    read_dataset(write(tmp_path, files | {"a.jpg": IMAGE, "b.jpg": IMAGE, "more/c.jpg": IMAGE}))
    assert "1 lines name no photo, such as 'gone'" in caplog.text
    assert re.search(r"1 photos have no annotation .*c\.jpg", caplog.text)
    read_dataset(write(tmp_path, {"c.jpg": IMAGE}))
    assert "a.xml and any other Pascal VOC files are ignored for YOLO" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": "<annotation><object>"}, r"cannot read .*a\.xml"),
        ({"a.json": coco("a.jpg")[:-9]}, r"cannot read .*a\.json"),
        ({"a.txt": YOLO, "data.yaml": "names: ["}, r"cannot read .*data\.yaml"),
        ({"a.txt": YOLO, "classes.txt": NAMES.encode("utf-16")}, r"classes\.txt: it is not UTF-8"),
        ({}, "has 1 photos, but no annotations"),
    ],
)
def test_an_unreadable_folder_is_explained(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read_dataset(write(tmp_path, {"a.jpg": IMAGE} | files))


def test_bccd_is_read_whole_but_for_its_two_points(shared, caplog):
    data = read_dataset(shared / "bccd")
    assert [len(split) for split in (data.train, data.val, data.test)] == [292, 87, 72]
    assert sum(len(image.labels) for image in data.train + data.test) == 4888 - 2
    warnings = [line for line in caplog.messages if line.startswith("warning")]
    assert [("00338.xml" in line, "00343.xml" in line) for line in warnings] == [(1, 0), (0, 1)]


@pytest.mark.parametrize(
    "name",
    [
        *("yolo-pose", "cvat-keypoints", "coco-without-bbox", "labelme-background"),
        *("holes-as-crowds", "xml-in-gb2312"),
    ],
)
def test_the_shared_folders(shared, name):
    (image,) = read_dataset(shared / "inputs/folders" / name).train
    assert image.boxes[0].tolist() == pytest.approx([32, 16, 48, 32], abs=0.11)
    assert set(image.labels) == {"头盔" if "gb2312" in name else "helmet"}
    assert not image.crowd.any()


def test_the_shared_folders_get_their_right_values(shared, spot, caplog):
    def objects(name):
        images = read_dataset(shared / "inputs/folders" / name).train
        assert not any(image.crowd.any() for image in images)
        return [
            pair
            for one in images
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
