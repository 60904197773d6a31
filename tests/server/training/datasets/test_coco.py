import json

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from testing.label_files import (
    SQUARE,
    coco,
    numbered_pixels,
    only_image,
)


def rle_of(pixels):
    rle = coco_masks.encode(np.asfortranarray(pixels, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


@pytest.mark.parametrize("bbox", [None, [], [0, 0, 0, 0]])
@pytest.mark.parametrize(
    "segmentation", [[SQUARE], rle_of(numbered_pixels() == 2)], ids=["poly", "rle"]
)
def test_a_coco_object_with_no_box_gets_its_masks(tmp_path, bbox, segmentation):
    image = only_image(tmp_path, {"x.json": coco("a.jpg", bbox=bbox, segmentation=segmentation)})
    assert image.boxes.tolist() == [[20, 10, 40, 30]]


def test_keypoints_files_count_only_without_others(tmp_path):
    files = {"person_keypoints_train.json": coco("a.jpg", bbox=[1, 1, 9, 9])}
    assert only_image(tmp_path, files).boxes.tolist() == [[1, 1, 10, 10]]
    assert only_image(tmp_path, {"instances_train.json": coco("a.jpg")}).boxes[0, 0] == 10.5


@pytest.mark.parametrize(
    ("flag", "group", "is_crowd"), [(True, "", False), (1, "common-objects", False), (1, "", True)]
)
def test_supervisions_holes_are_not_crowds(tmp_path, caplog, flag, group, is_crowd):
    caplog.set_level("INFO", "roiserve")
    document = json.loads(
        coco("a.jpg", iscrowd=flag, segmentation=rle_of(numbered_pixels() == 2))[1:]
    )
    document["categories"][0]["supercategory"] = group
    assert only_image(tmp_path, {"x.json": json.dumps(document)}).crowd.tolist() == [is_crowd]
    assert "marked as crowds" in caplog.text


def test_only_cvats_masks_are_not_crowds(tmp_path, caplog):
    mask = {"iscrowd": 1, "segmentation": {"size": [50, 100], "counts": [100, 4900]}}
    cvat = only_image(tmp_path / "1", {"a.json": coco("a.jpg", **mask, attributes={})})
    assert not cvat.crowd.any()
    assert only_image(tmp_path / "2", {"a.json": coco("a.jpg", **mask)}).crowd.all()
    assert caplog.text.count("every café cat is marked as a crowd") == 1
