import base64
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from testing.label_files import (
    SQUARE,
    decode_masks,
    labelme,
    numbered_pixels,
    only_image,
    shape,
)
from testing.seeded import encode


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
    image = only_image(tmp_path, {"a.json": json.dumps({"shapes": shapes, "imagePath": "a.jpg"})})
    assert image.labels == ("cat", "cat")
    holed, whole = decode_masks(image)
    np.testing.assert_array_equal(holed, numbered_pixels() == 2)
    assert whole.sum() == 400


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
    image = only_image(tmp_path, {"labels/a.json": labelme(*shapes)})
    boxes = [[10, 20, 60, 40], [0, 0, 30, 10], [40, 15, 60, 35], [70, 30, 82, 39], [0, 30, 9, 40]]
    np.testing.assert_allclose(image.boxes, boxes, atol=1e-4)
    assert image.crowd.tolist() == [False] * 4 + [True]
    assert image.segmentations[0] is None
    parts, ball, painted = (
        coco_masks.decode(one.rle(image.size)) for one in image.segmentations[1:4]
    )
    assert (parts.sum(), ball.sum()) == (200, pytest.approx(314, abs=8))
    assert painted.sum() == bitmap.sum()
    assert (painted[30:39, 70:82] == bitmap).all()
    assert [line.split(": ")[-1] for line in caplog.messages if "warning" in line] == [
        "the café cat shape is left out, since a point has no area"
    ]
