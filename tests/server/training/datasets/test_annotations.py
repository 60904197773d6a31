import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from roiserve.images.size_policy import SizePolicy
from roiserve.training.datasets import read_dataset
from testing.label_files import BOX, IMAGE, NAMES, coco, only_image, voc, write
from testing.seeded import encode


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
    (first,) = read_dataset(write(tmp_path / "1", {"a.jpg": IMAGE, "a.xml": hard})).train
    crowded = {"a.jpg": IMAGE, "a.json": coco("a.jpg", iscrowd=1)}
    (second,) = read_dataset(write(tmp_path / "2", crowded)).train
    assert [(one.difficult[0], one.crowd[0]) for one in (first, second)] == [(1, 0), (0, 1)]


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
    files = {"a.jpg": IMAGE, "classes.txt": NAMES, file: content}
    if file == "a.txt":
        files |= {"b.jpg": IMAGE, "b.txt": ""}
    data = read_dataset(write(tmp_path, files))
    assert not any(image.labels for image in data.train)
    assert any(str(tmp_path / file) in line and report in line for line in caplog.messages)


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
    assert only_image(tmp_path, files).boxes.tolist() == [pytest.approx([45, 5, 55, 45], abs=1e-3)]


@pytest.mark.parametrize(
    ("bbox", "contributor", "box"),
    [
        ([5, 60, 10, 20], "", [5, 60, 15, 80]),
        ([60, 5, 20, 10], "Label Studio", [35, 60, 45, 80]),
        ([5, 5, 10, 20], "Label Studio", [5, 5, 15, 25]),
        ([5, 5, 10, 20], "", [25, 5, 45, 15]),
    ],
)
def test_boxes_on_a_sideways_image_are_turned_only_if_drawn_so(tmp_path, bbox, contributor, box):
    exif = Image.Exif()
    exif[0x0112] = 6
    document = json.loads(coco("a.jpg", bbox=bbox)[1:]) | {"info": {"contributor": contributor}}
    sideways = encode(Image.new("RGB", (100, 50)), "JPEG", exif=exif)
    image = only_image(tmp_path, {"a.jpg": sideways, "a.json": json.dumps(document)})
    assert image.boxes.tolist() == [box]
