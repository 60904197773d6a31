"""What labelling tools really write under the names COCO, YOLO, VOC and labelme."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from roiserve.training.datasets import read_dataset
from testing.label_files import PHOTO, coco, voc, write
from testing.seeded import encode

SQUARE = [20, 10, 40, 10, 40, 30, 20, 30]


def only_photo(root, files):
    (photo,) = read_dataset(write(root, {"a.jpg": PHOTO} | files)).train
    return photo


def masks_of(photo):
    return [coco_masks.decode(one.rle(photo.size)).astype(bool) for one in photo.segmentations]


def rle_of(pixels):
    rle = coco_masks.encode(np.asfortranarray(pixels, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def numbered():
    pixels = np.zeros((50, 100), np.uint8)
    pixels[10:30, 20:40], pixels[25:50, 60:100], pixels[15:20, 25:30] = 2, 1, 0
    return pixels


def png(pixels, palette=None):
    picture = Image.fromarray(pixels)
    if palette:
        picture.putpalette(palette)
    return encode(picture, "PNG")


@pytest.mark.parametrize(
    "name",
    [
        *("yolo-pose", "cvat-keypoints", "coco-without-bbox", "labelme-background"),
        *("holes-as-crowds", "xml-in-gb2312"),
    ],
)
def test_the_shared_folders(shared, name):
    (photo,) = read_dataset(shared / "inputs/folders" / name).train
    assert photo.boxes[0].tolist() == pytest.approx([32, 16, 48, 32], abs=0.11)
    assert set(photo.labels) == {"头盔" if "gb2312" in name else "helmet"}
    assert not photo.crowd.any()


@pytest.mark.parametrize("bbox", [None, [], [0, 0, 0, 0]])
@pytest.mark.parametrize("segmentation", [[SQUARE], rle_of(numbered() == 2)], ids=["poly", "rle"])
def test_a_coco_object_with_no_box_gets_its_masks(tmp_path, bbox, segmentation):
    photo = only_photo(tmp_path, {"x.json": coco("a.jpg", bbox=bbox, segmentation=segmentation)})
    assert photo.boxes.tolist() == [[20, 10, 40, 30]]


def test_keypoints_files_count_only_without_others(tmp_path):
    files = {"person_keypoints_train.json": coco("a.jpg", bbox=[1, 1, 9, 9])}
    assert only_photo(tmp_path, files).boxes.tolist() == [[1, 1, 10, 10]]
    assert only_photo(tmp_path, {"instances_train.json": coco("a.jpg")}).boxes[0, 0] == 10.5


@pytest.mark.parametrize(
    ("flag", "group", "is_crowd"), [(True, "", False), (1, "common-objects", False), (1, "", True)]
)
def test_supervisions_holes_are_not_crowds(tmp_path, caplog, flag, group, is_crowd):
    caplog.set_level("INFO", "roiserve")
    document = json.loads(coco("a.jpg", iscrowd=flag, segmentation=rle_of(numbered() == 2))[1:])
    document["categories"][0]["supercategory"] = group
    assert only_photo(tmp_path, {"x.json": json.dumps(document)}).crowd.tolist() == [is_crowd]
    assert "marked as crowds" in caplog.text


@pytest.mark.parametrize("points", ["0.3 0.3 2", "0.3 0.3 2 0 0 0", "0.3 0.3 1 0 0 0 0.3 0.4 1"])
def test_a_pose_line_gives_its_box(tmp_path, points):
    lines = f"0 0.3 0.4 0.2 0.4 {points}\n0 0.3 0.4 0.2 0.4 0.3 0.3 1 0.3 0.4 1\n"
    photo = only_photo(tmp_path, {"a.txt": lines, "classes.txt": "cat"})
    np.testing.assert_allclose(photo.boxes, [[20, 10, 40, 30]] * 2, atol=1e-4)
    assert photo.segmentations == (None, None)


@pytest.mark.parametrize(
    ("line", "is_unclear"),
    [
        ("0 0.3 0.4 0.2 0.4 0.3 0.3 0.35 0.5 0.25 0.4", True),
        ("0 0.1 0.1 0.2 0.1 0.3 0.8 0.2 0.9 0.1 0.8", False),
    ],
)
def test_a_line_that_could_be_either_is_named(tmp_path, caplog, line, is_unclear):
    assert all(only_photo(tmp_path, {"a.txt": line, "classes.txt": "cat"}).segmentations)
    assert ("kpt_shape" in caplog.text) == is_unclear


@pytest.mark.parametrize(
    "hole",
    [
        {"points": [[25, 15], [30, 15], [30, 20], [25, 20]]},
        {"points": [[30, 20], [25, 15]], "shape_type": "rectangle"},
    ],
)
def test_labelmes_background_erases_what_was_drawn_before_it(tmp_path, hole):
    square = {"label": "cat", "points": np.reshape(SQUARE, (-1, 2)).tolist()}
    shapes = [square, {"label": "_background_", **hole}, square]
    photo = only_photo(tmp_path, {"a.json": json.dumps({"shapes": shapes, "imagePath": "a.jpg"})})
    assert photo.labels == ("cat", "cat")
    holed, whole = masks_of(photo)
    np.testing.assert_array_equal(holed, numbered() == 2)
    assert whole.sum() == 400


@pytest.mark.parametrize(
    ("encoding", "name"), [("GB2312", "头盔"), ("Shift_JIS", "猫"), ("EUC-KR", "개")]
)
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = (
        voc([2, 2, 20, 20])[1:]
        .replace("café cat", name)
        .replace("?>", f' encoding="{encoding}"?><!-- a -->')
    )
    assert only_photo(tmp_path, {"a.xml": text.encode(encoding)}).labels == (name,)


def test_vocs_masks_go_to_the_boxes_that_they_fill(tmp_path, caplog):
    pixels = numbered()
    pixels[0, :] = 255
    files = {
        "Annotations/a.xml": voc([21, 11, 40, 30], [61, 26, 100, 50]),
        "SegmentationObject/a.png": png(pixels, list(range(256)) * 3),
    }
    np.testing.assert_array_equal(masks_of(only_photo(tmp_path, files)), [pixels == 2, pixels == 1])
    assert "warning" not in caplog.text


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_penn_fudans_masks_need_no_boxes(tmp_path, dtype):
    photo = only_photo(tmp_path, {"PedMasks/a_mask.png": png(numbered().astype(dtype))})
    assert photo.labels == ("person", "person")
    assert photo.boxes.tolist() == [[60, 25, 100, 50], [20, 10, 40, 30]]
    np.testing.assert_array_equal(masks_of(photo), [numbered() == 1, numbered() == 2])


@pytest.mark.parametrize("tool", ["cvat", "labelme"])
def test_masks_alone_take_their_classes_from_the_class_pictures(tmp_path, tool):
    colours = np.uint8([[0, 0, 0], [0, 0, 255], [9, 200, 9]])
    if tool == "cvat":
        names = {
            "labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\ncat:9,200,9::\ndog:0,0,255::"
        }
        picture = png(colours[numbered()])
    else:
        names = {"class_names.txt": "_background_\ndog\ncat"}
        picture = png(numbered(), colours.ravel().tolist())
    files = dict.fromkeys(["SegmentationObject/a.png", "SegmentationClass/a.png"], picture)
    photo = only_photo(tmp_path, names | files)
    assert dict(zip(photo.labels, photo.boxes[:, 0], strict=True)) == {"cat": 20, "dog": 60}


@pytest.mark.parametrize("form", ["grey", "rgb", "one bit", "zero and one", "palette", "soft"])
def test_each_blob_of_a_binary_mask_is_an_object(tmp_path, form):
    inside = numbered() > 0
    soft = np.uint8(255 * inside)
    soft[10, 20:40], soft[9, 20:40] = np.arange(200, 220), np.arange(40, 60)
    picture = {
        "grey": png(np.uint8(255 * inside)),
        "rgb": png(np.uint8(255 * inside)[..., None].repeat(3, 2)),
        "one bit": png(inside),
        "zero and one": png(np.uint8(inside)),
        "palette": png(np.uint8(inside), [0, 0, 0, 255, 0, 0]),
        "soft": png(soft),
    }[form]
    photo = only_photo(tmp_path, {"a_mask.png": picture})
    assert photo.boxes.tolist() == [[20, 10, 40, 30], [60, 25, 100, 50]]


def test_a_void_outline_is_no_object(tmp_path):
    pixels = numbered()
    pixels[5:8, :] = 255
    assert len(only_photo(tmp_path, {"a_mask.png": png(pixels)}).labels) == 2
