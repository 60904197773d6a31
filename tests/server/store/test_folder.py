"""Absurd and damaged model folders get a message, and take no memory to speak of."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from roiserve.core.errors import ModelError
from roiserve.store.folder import load_model, open_folder
from testing.label_files import write
from testing.mutations import mutations

pytestmark = pytest.mark.usefixtures("seeded_hub")


class NoRealTensors(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function is torch.empty and str((kwargs or {}).get("device")) != "meta":
            assert np.prod(args[0]) < 1e6
        return function(*args, **kwargs or {})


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


@pytest.mark.slow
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
    folder = shutil.copytree(folder_of(kind), tmp_path / "it", copy_function=os.symlink)
    fields = json.loads((folder / "model.json").read_text())
    change(fields)
    (folder / "model.json").unlink()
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
