import numpy as np
import pytest

from testing.label_files import (
    IMAGE,
    labels_by_image,
    only_image,
    write,
)


@pytest.mark.parametrize("other", ["a_old/data.yaml", "coco.yaml"])
def test_the_roots_own_data_yaml_names_the_classes(tmp_path, other):
    files = {"images/a.jpg": IMAGE, "labels/a.txt": "0 .5 .5 .2 .2", "data.yaml": "names: [cat]"}
    write(tmp_path, files | {other: "names: [dog]"})
    assert labels_by_image(tmp_path) == {"images/a.jpg": ("cat",)}


@pytest.mark.parametrize("points", ["0.3 0.3 2", "0.3 0.3 2 0 0 0", "0.3 0.3 1 0 0 0 0.3 0.4 1"])
def test_a_pose_line_gives_its_box(tmp_path, points):
    lines = f"0 0.3 0.4 0.2 0.4 {points}\n0 0.3 0.4 0.2 0.4 0.3 0.3 1 0.3 0.4 1\n"
    image = only_image(tmp_path, {"a.txt": lines, "classes.txt": "cat"})
    np.testing.assert_allclose(image.boxes, [[20, 10, 40, 30]] * 2, atol=1e-4)
    assert image.segmentations == (None, None)


@pytest.mark.parametrize(
    ("line", "is_unclear"),
    [
        ("0 0.3 0.4 0.2 0.4 0.3 0.3 0.35 0.5 0.25 0.4", True),
        ("0 0.1 0.1 0.2 0.1 0.3 0.8 0.2 0.9 0.1 0.8", False),
    ],
)
def test_a_line_that_could_be_either_is_named(tmp_path, caplog, line, is_unclear):
    assert all(only_image(tmp_path, {"a.txt": line, "classes.txt": "cat"}).segmentations)
    assert ("kpt_shape" in caplog.text) == is_unclear
