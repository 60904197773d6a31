"""Small files that stand for a great deal of work are refused within a cap on time and memory."""

import json
import logging
import pickle
from contextlib import suppress
from functools import partial

import pytest
import torch

from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.convert.importers.rcnn import files
from roiserve.convert.importers.rcnn.configs.files import load_file
from roiserve.convert.importers.rcnn.settings import Choices
from roiserve.convert.importers.resource_limits import CapError, Caps, run_capped
from roiserve.core.errors import ModelError, RoiserveError
from roiserve.training.datasets import read_dataset
from roiserve_client import Mask
from testing import source_models
from testing.darknet import SHORTCUTS_CFG, write_weights
from testing.label_files import BOX, PHOTO, YOLO, coco, voc, write
from testing.mutations import amplifications

ENCODE, HEX = b"c_codecs\nencode\n", b"X\x03\0\0\0hex"
PAST_A_CAP = "asks for more than|takes more than"
PICKLES = {
    "memo index": b"\x80\x02Nr\0\0\0\x10.",
    "nested encoding": b"\x80\x03" + ENCODE * 40 + b"C\x01a" + (HEX + b"\x86R") * 40 + b".",
    "shared tuples as a key": b"\x80\x02})" + b"2\x86" * 60 + b"Ns.",
}
DOUBLING = "a = dict(x=1)\n" + "a = dict(x=a, y=a)\n" * 40


@pytest.fixture(autouse=True)
def _short_caps(monkeypatch):
    monkeypatch.setattr(files, "_BASE_SECONDS", 1)


@pytest.mark.parametrize("kind", PICKLES)
def test_a_costly_pickle_is_refused(tmp_path, kind):
    (path := tmp_path / "model.pkl").write_bytes(PICKLES[kind])
    with pytest.raises(ModelError, match=PAST_A_CAP):
        files.from_file(path, Choices())


def test_a_costly_configuration_is_refused(tmp_path):
    source_models.restore_recorded("detectron2_cascade_mask_resnext", tmp_path)
    (config := tmp_path / "config.py").write_text(DOUBLING)
    with pytest.raises(ModelError, match=PAST_A_CAP):
        files.from_file(tmp_path / "model.pth", Choices(), config)


def test_a_tensor_that_repeats_one_value_a_trillion_times_is_refused(tmp_path):
    source_models.restore_recorded("detectron2_cascade_mask_resnext", tmp_path)
    weights = files.read_checkpoint(tmp_path / "model.pth").contents["model"]
    weights["pixel_mean"] = torch.zeros(1).expand(10**12)
    torch.save({"model": dict(weights)}, tmp_path / "model.pth")
    with pytest.raises(ModelError, match=PAST_A_CAP):
        files.from_file(tmp_path / "model.pth", Choices())


def test_a_run_length_of_a_million_digits_is_refused():
    with pytest.raises(ValueError, match="too long for any image"):
        Mask((9, 9), "o" * 1_000_000 + "1").to_array()


def test_a_capped_call_gives_its_result_or_its_error():
    caps = Caps(1, 50 << 20)
    assert run_capped(partial(pickle.loads, pickle.dumps([1])), caps) == [1]
    with pytest.raises(ValueError, match="invalid literal"):
        run_capped(partial(int, "x"), caps)
    with pytest.raises(CapError, match="more than 50 MiB"):
        run_capped(partial(bytearray, 60 << 20), caps)


def read_labels_and_masks(path):
    for photo in read_dataset(path.parent).train:
        for outline in filter(None, photo.segmentations[:20]):
            with suppress(ValueError):
                outline.rle(photo.size)


def read_darknet(path):
    from_darknet(path, path.with_name("w.weights"), None, None)


def read_or_explain_each(read, path, contents):
    logging.disable()
    for data in contents:
        path.write_bytes(data)
        with suppress(RoiserveError):
            read(path)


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
    "a.py": (load_file, "n = 2\nm = dict(a=[1, n * 3], b='x')\nm.update(c=m['a'])\n"),
    "a.yaml": (load_file, "MODEL:\n  SIZES: [[32, 64]]\n  NAME: (1, 2)\n"),
}


@pytest.mark.parametrize("name", SEEDS)
def test_no_parser_takes_far_more_than_its_files_size(tmp_path, name):
    read, text = SEEDS[name]
    path = write(tmp_path, {"a.jpg": PHOTO, name: text}) / name
    if read is read_darknet:
        write_weights(path, tmp_path / "w.weights")
    contents = list(amplifications(text, 15))
    run_capped(partial(read_or_explain_each, read, path, contents), Caps(30, 256 << 20))
