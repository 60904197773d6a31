import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

from roiserve.core.errors import ModelError
from roiserve.images.decoder import decode
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import optimize_for_cpu
from roiserve.store.folder import load_model
from roiserve.store.hub import load_backbone
from testing.seeded import encode, photo, torchvision_resnet
from testing.server_process import PATIENCE

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "copy")


def edit(folder, change):
    fields = json.loads((folder / "model.json").read_text())
    change(fields)
    (folder / "model.json").write_text(json.dumps(fields))


@pytest.mark.slow
@torch.no_grad()
def test_the_folded_and_fused_backbone_is_torchvisions_resnet(spec):
    ours = load_backbone(spec.backbone)
    optimize_for_cpu(ours)
    theirs = create_feature_extractor(torchvision_resnet(), ["layer2", "layer3", "layer4"])
    for shape in [(1, 3, 96, 128), (2, 3, 64, 32), (1, 3, 96, 128)]:
        pixels = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        assert_close(ours(pixels)[1:], list(theirs(pixels).values()), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("size", [(50, 31), (230, 150)])
def test_a_batch_is_resized_as_pillow_does_then_normalised_and_padded(spec, size):
    image = decode(encode(photo(*size)), spec.preprocessing.sizing)
    batch = Collator(
        spec.preprocessing.model_copy(update={"mean": (10, 20, 30), "std": (2, 4, 8)})
    )([image])
    height, width = image.resized
    expected = np.array(photo(*size).resize((width, height), Image.Resampling.BILINEAR))
    actual = batch.pixels[0, :, :height, :width].permute(1, 2, 0).numpy() * (2, 4, 8) + (10, 20, 30)
    assert np.abs(actual - expected).max() <= 1.01  # Pillow rounds after each of its two passes
    assert batch.pixels.shape[2:] == (96, 128)
    assert not batch.pixels[0, :, height:].any()
    assert batch.sizes.tolist() == [[height, width]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.update(format_version=4), "needs a newer roiserve"),
        (lambda f: f.update(family="yolo"), "family: yolo is none of rfcn"),
        (lambda f: f.pop("labels"), "labels: Field required"),
        (lambda f: f["labels"].append("more"), "does not fit the labels.*class_maps"),
        (lambda f: f["thresholds"].update(min_scroe=1), "thresholds.min_scroe"),
        (lambda f: f["preprocessing"].update(canvas_step=20), "canvas_step.*multiple of 32"),
        (lambda f: f["backbone"].update(sha256="0" * 64), "not the backbone that this model was"),
        (lambda f: f["backbone"].update(prefix="other."), "no ResNet-50 under 'other.'"),
    ],
)
def test_a_wrong_model_json_is_explained(folder, change, message):
    edit(folder, change)
    with pytest.raises(ModelError, match=message):
        load_model(str(folder))


@pytest.mark.parametrize("name", ["model.json", "heads.safetensors"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(ModelError, match=f"cannot read .*{name}"):
        load_model(str(folder))


def test_an_unknown_model_lists_the_built_in_ones():
    with pytest.raises(ModelError, match=r"neither a built-in model \(.*rfcn-voc\) nor a folder"):
        load_model("rfcn")


@pytest.mark.slow
def test_an_unreachable_hub_is_explained(dead_address, tmp_path):
    # The hub's client would sleep for over 20 seconds between its tries.
    program = "import runpy, time; time.sleep = lambda _: None; runpy.run_module('roiserve')"
    variables = {"HF_ENDPOINT": f"http://{dead_address}", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", program, "serve"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 1
    assert "error: cannot fetch the backbone" in result.stderr
    assert "HF_ENDPOINT" in result.stderr
    assert "Traceback" not in result.stderr
