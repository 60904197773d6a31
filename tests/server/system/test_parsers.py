"""Absurd and damaged files get a message, and take little time and memory."""

import json
from functools import partial

import pytest

from roiserve.convert.importers.labels import read_labels
from roiserve.convert.importers.rcnn.configs.loader import load_config
from roiserve.convert.importers.resource_limits import ResourceLimits, run_with_limits
from roiserve.core.errors import DataError, ModelError
from roiserve.training.datasets import read_dataset
from roiserve_client import Mask
from testing.darknet import SHORTCUTS_CFG, write_weights
from testing.label_files import BOX, IMAGE, YOLO, coco, voc, write
from testing.mutations import amplifications, mutations
from testing.parser_runs import read_darknet, read_labels_and_masks, read_or_explain_each

LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10)
)
ABSURD_YAML = {
    "more than 100,000 values": LAUGHS + "names: *a9",
    "a value that contains it": "names: &loop [*loop]",
    "nested more than 64 deep": "names: " + "[" * 100_000,
    "limit of 2 MiB": "names: [a]\n" + "#" * (2 << 20),
}


@pytest.mark.parametrize("cause", ABSURD_YAML)
def test_absurd_yaml_is_refused(tmp_path, cause):
    write(tmp_path, {"a.jpg": IMAGE, "a.txt": YOLO, "data.yaml": ABSURD_YAML[cause]})
    with pytest.raises(DataError, match=cause):
        read_dataset(tmp_path)
    with pytest.raises(ModelError, match=cause):
        load_config(tmp_path / "data.yaml")


def test_configurations_that_build_on_each_other_twice_over_are_refused(tmp_path):
    for number in range(28):
        (tmp_path / f"{number}.py").write_text(f"_base_ = ['{number + 1}.py', '{number + 1}.py']")
    (tmp_path / "28.py").write_text("a = 1")
    with pytest.raises(ModelError, match="more than 100 bases"):
        load_config(tmp_path / "0.py")


@pytest.mark.parametrize("suffix", [".yaml", ".py"])
def test_a_mutated_configuration_is_read_or_explained(tmp_path, suffix):
    text = {
        ".yaml": 'MODEL:\n  RPN: &a {SIZES: [[32], [64]], STEPS: "(1, 2)"}\n  OTHER: *a\n',
        ".py": "n = 2\nmodel = dict(head=dict(sizes=[8 * n, 16], scale=(1, 2**n)), name='a')\n",
    }[suffix]
    path, refused = tmp_path / f"config{suffix}", 0
    for data in mutations(text, 300):
        path.write_bytes(data)
        try:
            load_config(path)
        except ModelError:
            refused += 1
    assert 0 < refused < 300


def test_a_huge_list_of_labels_is_refused(tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"a\n" * (9 << 20))
    with pytest.raises(ModelError, match="limit of 16 MiB"):
        read_labels(tmp_path / "labels.txt")


def test_a_run_length_of_a_million_digits_is_refused():
    with pytest.raises(ValueError, match="too long for any image"):
        Mask((9, 9), "o" * 1_000_000 + "1").to_array()


SHAPE = {"label": "cat", "points": [[1, 1], [30, 2], [9, 30]], "shape_type": "polygon"}
SEEDS = {
    "a.xml": (read_labels_and_masks, voc(BOX).replace("><", ">\n<")),
    "a.txt": (read_labels_and_masks, YOLO + "0 0.1 0.1 0.5 0.1 0.3 0.8\n"),
    "a.json": (read_labels_and_masks, json.dumps({"shapes": [SHAPE], "imagePath": "a.jpg"})),
    "coco.json": (
        read_labels_and_masks,
        coco("a.jpg", segmentation={"size": [50, 100], "counts": "5o2"}),
    ),
    "a.cfg": (read_darknet, SHORTCUTS_CFG),
    "a.py": (load_config, "n = 2\nm = dict(a=[1, n * 3], b='x')\nm.update(c=m['a'])\n"),
    "a.yaml": (load_config, "MODEL:\n  SIZES: [[32, 64]]\n  NAME: (1, 2)\n"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDS)
def test_no_parser_takes_far_more_than_its_files_size(tmp_path, name):
    read, text = SEEDS[name]
    path = write(tmp_path, {"a.jpg": IMAGE, name: text}) / name
    if read is read_darknet:
        write_weights(path, tmp_path / "w.weights")
    contents = list(amplifications(text, 15))
    run_with_limits(
        partial(read_or_explain_each, read, path, contents), ResourceLimits(30, 256 << 20)
    )
