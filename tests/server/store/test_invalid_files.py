"""Absurd and damaged model files and settings get a message, and take no memory to speak of."""

import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.convert.importers.dpm import matlab
from roiserve.convert.importers.labels import read_labels
from roiserve.convert.importers.rcnn.configs.files import load_file
from roiserve.core.errors import DataError, ModelError
from roiserve.store.folder import load_model, open_folder
from roiserve.training.datasets import read_dataset
from testing.darknet import SHORTCUTS_CFG, write_weights
from testing.label_files import PHOTO, YOLO, write
from testing.mutations import mutations

pytestmark = pytest.mark.usefixtures("seeded_hub")

LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10)
)
ABSURD_YAML = {
    "more than 100,000 values": LAUGHS + "names: *a9",
    "a value that contains it": "names: &loop [*loop]",
    "nested more than 64 deep": "names: " + "[" * 100_000,
    "limit of 2 MiB": "names: [a]\n" + "#" * (2 << 20),
}


class NoRealTensors(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function is torch.empty and str((kwargs or {}).get("device")) != "meta":
            assert np.prod(args[0]) < 1e6
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("cause", ABSURD_YAML)
def test_absurd_yaml_is_refused(tmp_path, cause):
    write(tmp_path, {"a.jpg": PHOTO, "a.txt": YOLO, "data.yaml": ABSURD_YAML[cause]})
    with pytest.raises(DataError, match=cause):
        read_dataset(tmp_path)
    with pytest.raises(ModelError, match=cause):
        load_file(tmp_path / "data.yaml")


def test_configurations_that_build_on_each_other_twice_over_are_refused(tmp_path):
    for number in range(28):
        (tmp_path / f"{number}.py").write_text(f"_base_ = ['{number + 1}.py', '{number + 1}.py']")
    (tmp_path / "28.py").write_text("a = 1")
    with pytest.raises(ModelError, match="more than 100 bases"):
        load_file(tmp_path / "0.py")


def wide_layers(fields):
    layer = {"kind": "convolutional", "filters": 20_000, "size": 3, "stride": 64, "padding": 1}
    layer |= {"groups": 1, "activation": "linear"}
    head = layer | {"filters": 5 + len(fields["labels"])}
    yolo = {"kind": "yolo", "anchors": [[8, 8]], "centre_scale": 1}
    fields["layers"] = [layer, layer, head, yolo]


def large_maps(fields):
    fields["layers"][:0] = [{"kind": "upsample", "stride": 64}] * 3


def anchors(count):
    sides = list(range(1, count + 1))
    return lambda fields: fields["proposals"].update(anchor_sizes=sides, anchor_ratios=sides)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("yolo", wide_layers, "does not fit the labels and layers"),
        ("yolo", large_maps, "limit of 256 values per pixel"),
        ("rfcn", anchors(3000), "anchor_sizes: Tuple should have at most 64 items"),
        ("rfcn", anchors(64), "does not fit the labels and layers"),
        ("rfcn", lambda fields: fields.update(labels=[*map(str, range(40_000))]), "does not fit"),
        ("rfcn", lambda fields: fields.update(labels=[*map(str, range(60_000))]), "at most 50000"),
        ("fpn", lambda fields: fields["roi_head"].update(bins=64, hidden_widths=[8192]), "not fit"),
    ],
)
def test_an_absurd_model_is_refused_before_it_is_built(folder_of, tmp_path, kind, change, cause):
    folder = shutil.copytree(folder_of(kind), tmp_path / "it")
    fields = json.loads((folder / "model.json").read_text())
    change(fields)
    (folder / "model.json").write_text(json.dumps(fields))
    with pytest.raises(ModelError, match=cause), NoRealTensors():
        load_model(str(folder))


def test_a_deeply_nested_model_json_is_refused(tmp_path):
    with pytest.raises(ModelError, match="nested too deeply"):
        open_folder(str(write(tmp_path, {"model.json": "[" * 100_000})))


@pytest.mark.parametrize("kind", ["rfcn", "whole", "yolo", "dpm"])
def test_a_mutated_model_json_is_read_or_explained(folder_of, tmp_path, kind):
    refused = 0
    for data in mutations((folder_of(kind) / "model.json").read_text(), 300):
        try:
            open_folder(str(write(tmp_path, {"model.json": data})))
        except ModelError:
            refused += 1
    assert 0 < refused < 300


def test_a_mutated_cfg_is_imported_or_explained(tmp_path):
    cfg, weights, refused = tmp_path / "a.cfg", tmp_path / "a.weights", 0
    cfg.write_text(SHORTCUTS_CFG)
    write_weights(cfg, weights)
    for data in mutations(SHORTCUTS_CFG, 200):
        cfg.write_bytes(data)
        try:
            from_darknet(cfg, weights, None, None)
        except ModelError:
            refused += 1
    assert 0 < refused < 200
    cfg.write_text(re.sub(r"classes ?= ?\d+", "classes=2000000000", SHORTCUTS_CFG))
    with pytest.raises(ModelError, match="classes=2000000000, which is not from 1 to 50,000"):
        from_darknet(cfg, weights, None, None)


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
            load_file(path)
        except ModelError:
            refused += 1
    assert 0 < refused < 300


def test_a_mat_file_that_crashes_or_swamps_its_reader_is_explained(tmp_path):
    from scipy.io import savemat  # which `make gpu-check` does without

    savemat(file := io.BytesIO(), {"model": {"weights": np.arange(4.0)}})
    whole, path = file.getvalue(), tmp_path / "a.mat"
    doubles, one_by_one = b"\x09\0\0\0\x20\0\0\0", b"\x01\0\0\0\x01\0\0\0"
    path.write_bytes(whole)
    assert matlab.load_variable(path, "model").weights.tolist() == [0, 1, 2, 3]
    for old, new, cause in (
        (doubles, b"\0" + doubles[1:], "its reader ended with SIGSEGV"),
        (one_by_one, b"\0\x40\0\0\0\x40\0\0", "it asks for more than 256 MiB"),
    ):
        path.write_bytes(whole.replace(old, new, 1))
        with pytest.raises(ModelError, match=f"damaged, or not a MATLAB file: {cause}"):
            matlab.load_variable(path, "model")


def test_a_huge_list_of_labels_is_refused(tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"a\n" * (9 << 20))
    with pytest.raises(ModelError, match="limit of 16 MiB"):
        read_labels(tmp_path / "labels.txt")
