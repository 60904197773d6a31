"""Labelled folders as CVAT, Label Studio and Roboflow export them."""

import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

from roiserve.core.errors import DataError
from roiserve.core.images import Size
from roiserve.images.size_policy import SizePolicy
from roiserve.training.datasets import read_dataset
from roiserve.training.datasets.segmentations import Segmentation
from testing.label_files import BOM, BOX, NAMES, PHOTO, YOLO, coco, voc, write
from testing.seeded import encode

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
        **dict.fromkeys(["JPEGImages/day 1/a.JPG", "JPEGImages/b.v2.jpeg"], PHOTO),
        **dict.fromkeys(["JPEGImages/c.jpg", "SegmentationClass/c.png"], PHOTO),
    },
    "label studio voc": {
        "Annotations/7.xml": voc(BOX, more="<filename>a.JPG</filename>"),
        "Annotations/b.xml": voc(size=(0, 0), more="<filename>stale.jpg</filename>"),
        **dict.fromkeys(["images/a.JPG", "images/b.png", "__MACOSX/._a.jpg"], PHOTO),
    },
    "roboflow voc": {
        **{"train/a.xml": voc(BOX), "train/b.xml": voc(), "test/a.xml": voc(BOX)},
        **dict.fromkeys(["train/a.jpg", "train/b.jpg", "test/a.jpg"], PHOTO),
    },
    "cvat coco": {
        "annotations/instances_default.json": coco("a.JPG", "b.jpg"),
        "annotations/instances_Test.json": coco("a.JPG"),
        **dict.fromkeys(["images/default/a.JPG", "images/default/b.jpg"], PHOTO),
        "images/Test/a.JPG": PHOTO,
    },
    "label studio coco": {
        "result.json": coco("/../../data/upload/1/a.jpg", "images\\1\\b.jpg"),
        **dict.fromkeys(["images/a.jpg", "images/b.jpg"], PHOTO),
    },
    "roboflow coco": {
        "train/_annotations.coco.json": coco("a.jpg", "b.jpg"),
        "test/_annotations.coco.json": coco("a.jpg"),
        **dict.fromkeys(["train/a.jpg", "train/b.jpg", "test/a.jpg"], PHOTO),
    },
    "cvat yolo": {
        "obj.names": BOM + NAMES,
        "train.txt": "data/obj_train_data/a.JPG\ndata/obj_train_data/b.jpg\n",
        **{"obj_train_data/a.txt": YOLO, "obj_train_data/b.txt": "", "obj_Test_data/a.txt": YOLO},
        **dict.fromkeys(["obj_train_data/a.JPG", "obj_train_data/b.jpg"], PHOTO),
        "obj_Test_data/a.jpg": PHOTO,
    },
    "cvat ultralytics": {
        "data.yaml": "names:\n  0: no\n  1: café cat\npath: .\ntrain: train.txt\n",
        "train.txt": "data/images/train/a.jpg\ndata/images/train/b.jpg\n",
        "labels/train/a.txt": "1 0.105 0.4 0.6 0.5 0.3 0.905\n",  # a polygon
        **dict.fromkeys(["images/train/a.jpg", "images/train/b.jpg"], PHOTO),
    },
    "darknet": {
        "data/obj.names": NAMES,
        **{"data/train.txt": "/x/JPEGImages/a.jpg\n/x/JPEGImages/b.jpg", "data/test.txt": "c  1"},
        **dict.fromkeys(["data/labels/a.txt", "data/labels/c.txt"], YOLO),
        **dict.fromkeys([f"data/JPEGImages/{name}.jpg" for name in "abc"], PHOTO),
        **{"output/metrics.json": "{}\n{}", "output/build.xml": "<a>", "output/args.yaml": ": ["},
    },
    "ultralytics pose, split in its yaml": {
        "data.yaml": "kpt_shape: [1, 2]\nnames: [no, café cat]\ntest: /sets/x/images/holdout",
        **dict.fromkeys(["labels/a.txt", "labels/holdout/a.txt"], YOLO.strip() + " 0.9 0.9"),
        **dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/holdout/a.jpg"], PHOTO),
    },
    "labelimg, with classes in two orders": {
        **{"train/classes.txt": NAMES, "test/classes.txt": "café cat\nno"},
        **dict.fromkeys(["train/a.txt", "test/test1.txt"], YOLO),
        **dict.fromkeys(["train/a.jpg", "train/b.jpg", "test/test1.jpg"], PHOTO),
    },
    "label studio yolo": {
        "classes.txt": NAMES,
        "notes.json": '{"categories": [], "info": {}}',
        "labels/a.txt": YOLO,
        **dict.fromkeys(["images/a.JPG", "images/b.jpg"], PHOTO),
    },
    "roboflow yolo": {
        "data.yaml": f"{BOM}train: ../train/images\nnc: 2\nnames: [no, 'café cat']\n",
        "README.roboflow.txt": "Exported",
        **{"train/labels/a.txt": YOLO, "train/labels/b.txt": "", "test/labels/a.txt": YOLO},
        **dict.fromkeys(["train/images/a.jpg", "train/images/b.jpg", "test/images/a.jpg"], PHOTO),
    },
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_reads_alike(tmp_path, caplog, files):
    data = read_dataset(write(tmp_path, files))
    a, b = sorted(data.train, key=lambda photo: photo.path.name)
    assert (a.labels, a.size, b.labels) == (("café cat",), (50, 100), ())
    assert a.boxes.tolist() == [pytest.approx(BOX)]
    assert len(data.test) == any(re.search("(?i)test|holdout", name) for name in files)
    assert all(photo.labels and photo.path != a.path for photo in data.test)
    assert "warning" not in caplog.text


def test_whole_voc_pixels_count_from_one(tmp_path):
    (photo,) = read_dataset(write(tmp_path, {"a.jpg": PHOTO, "a.xml": voc([1, 1, 100, 50])})).train
    assert photo.boxes.tolist() == [[0, 0, 100, 50]]


@pytest.mark.parametrize("orientation", [3, 5, 6, 7, 8])
@pytest.mark.parametrize("frame", ["upright", "stored"])
def test_boxes_follow_the_exif_orientation(tmp_path, orientation, frame):
    image, exif = Image.new("RGB", (100, 50)), Image.Exif()
    ImageDraw.Draw(image).rectangle((0, 10, 29, 19), "white")
    exif[0x0112] = orientation
    write(tmp_path, {"a.png": encode(image, exif=exif), "a.xml": voc(size=(0, 0))})
    decoded = read_dataset(tmp_path).train[0].decode(SizePolicy(50, 100, 32, False))
    upright = Image.fromarray(decoded.pixels)
    labelled = image if frame == "stored" and orientation != 3 else upright
    write(tmp_path, {"a.xml": voc(np.add(labelled.getbbox(), 1e-6), size=labelled.size)})
    assert read_dataset(tmp_path).train[0].boxes[0] == pytest.approx(upright.getbbox(), abs=1e-4)


def test_crowds_and_difficult_objects_are_marked(tmp_path):
    hard = voc(BOX).replace("</name>", "</name><difficult>1</difficult>")
    (first,) = read_dataset(write(tmp_path / "1", {"a.jpg": PHOTO, "a.xml": hard})).train
    crowded = {"a.jpg": PHOTO, "a.json": coco("a.jpg", iscrowd=1)}
    (second,) = read_dataset(write(tmp_path / "2", crowded)).train
    assert [(one.difficult[0], one.crowd[0]) for one in (first, second)] == [(1, 0), (0, 1)]


def test_a_test_photo_is_never_for_training(tmp_path):
    files = {"a.jpg": PHOTO, "train.json": coco("a.jpg"), "test.json": coco("a.jpg")}
    assert not read_dataset(write(tmp_path / "both", files)).train
    assert not read_dataset(write(tmp_path / "test", LAYOUTS["label studio yolo"])).train


@pytest.mark.parametrize(
    ("file", "content", "report"),
    [
        ("a.xml", voc([9, 1, 5, 9]), "inverted"),
        ("a.xml", voc([5, 5, 5, 5]), "no more than a pixel"),
        ("a.xml", voc(["1;5", 1, 9, 9]), "not numbers"),
        ("a.xml", voc([95, 1, 200, 9]), "outside the photo"),
        ("a.xml", voc(BOX).replace("café cat", ""), "no class"),
        ("a.xml", voc(BOX, size=(50, 100)), "100x50, but labelled as 50x100"),
        ("gone.xml", voc(BOX), "no such photo"),
        ("a.json", coco("a.jpg", category_id=3), "no category 3"),
        ("a.json", coco("a.jpg", image_id=3), "no image 3"),
        ("a.json", coco("a.jpg", bbox=[]), "not numbers"),
        ("a.txt", "2 0.5 0.5 0.1 0.1", "no class 2"),
        ("a.txt", "1 50 25 10 10", "outside the photo"),
        ("a.txt", "1 0.5 0.5", "neither a box nor a polygon"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_left_out_is_reported_with_its_file(tmp_path, caplog, file, content, report):
    files = {"a.jpg": PHOTO, "classes.txt": NAMES, file: content}
    if file == "a.txt":
        files |= {"b.jpg": PHOTO, "b.txt": ""}
    data = read_dataset(write(tmp_path, files))
    assert not any(photo.labels for photo in data.train)
    assert any(str(tmp_path / file) in line and report in line for line in caplog.messages)


def test_photos_that_a_list_or_another_layout_names_are_not_lost_silently(tmp_path, caplog):
    files = {"train.txt": "a\nb\nc\ngone", "a.xml": voc(BOX), "b.xml": voc(), "c.txt": YOLO}
    read_dataset(write(tmp_path, files | {"a.jpg": PHOTO, "b.jpg": PHOTO, "more/c.jpg": PHOTO}))
    assert "1 lines name no photo, such as 'gone'" in caplog.text
    assert re.search(r"1 photos have no annotation .*c\.jpg", caplog.text)
    read_dataset(write(tmp_path, {"c.jpg": PHOTO}))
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
        read_dataset(write(tmp_path, {"a.jpg": PHOTO} | files))


def test_bccd_is_read_whole_but_for_its_two_points(shared, caplog):
    data = read_dataset(shared / "bccd")
    assert [len(split) for split in (data.train, data.val, data.test)] == [292, 87, 72]
    assert sum(len(photo.labels) for photo in data.train + data.test) == 4888 - 2
    warnings = [line for line in caplog.messages if line.startswith("warning")]
    assert [("00338.xml" in line, "00343.xml" in line) for line in warnings] == [(1, 0), (0, 1)]


def labels_by_photo(root):
    data = read_dataset(root)
    return {str(x.path.relative_to(root)): x.labels for x in (*data.train, *data.test) if x.labels}


@pytest.mark.parametrize("other", ["a_old/data.yaml", "coco.yaml"])
def test_the_roots_own_data_yaml_names_the_classes(tmp_path, other):
    files = {"images/a.jpg": PHOTO, "labels/a.txt": "0 .5 .5 .2 .2", "data.yaml": "names: [cat]"}
    write(tmp_path, files | {other: "names: [dog]"})
    assert labels_by_photo(tmp_path) == {"images/a.jpg": ("cat",)}


def test_a_whole_path_outranks_a_guessed_split(tmp_path):
    names = ["crash_test/f1.jpg", "highway/f1.jpg"]
    write(tmp_path, {"instances_default.json": coco(*names), **dict.fromkeys(names, PHOTO)})
    assert labels_by_photo(tmp_path) == {"crash_test/f1.jpg": ("café cat",)}


def test_only_labelmes_own_drawings_are_passed_over(tmp_path):
    write(tmp_path, {"FlowVisualization/a.jpg": PHOTO, "FlowVisualization/a.xml": voc(BOX)})
    assert list(labels_by_photo(tmp_path)) == ["FlowVisualization/a.jpg"]


def test_entities_absurd_sizes_and_looping_links_cost_only_their_photos(tmp_path, caplog):
    files = {f"{name}.jpg": PHOTO for name in "abc"} | {"a.xml": voc(BOX), "d.xml": voc(BOX)}
    files["b.xml"] = '<!DOCTYPE a [<!ENTITY e "<b/>">]><annotation>&e;</annotation>'
    write(tmp_path, files | {"c.xml": voc(BOX, size=(1e30, 5e29))})
    (tmp_path / "d.jpg").symlink_to("d.jpg")
    assert list(labels_by_photo(tmp_path)) == ["a.jpg"]
    for cause in ("XML entities", "no photo has the size", "cannot be opened"):
        assert cause in caplog.text


def test_an_absurdly_long_outline_is_refused():
    size, zigzag = Size(3000, 4000), [v for x in range(3000) for v in (x, 3000 * (x % 2))]
    with pytest.raises(ValueError, match="pixels long"):
        Segmentation([zigzag], size, None).rle(size)
