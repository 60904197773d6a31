"""The architecture page's examples, as they are written there."""

import base64
import re
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from roiserve import load
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.models.backbones.registry import TRUNKS
from roiserve.models.families import FAMILIES, build_trained
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.store.folder import load_model, save_model
from testing import source_models
from testing.peers import seeding
from testing.seeded import encode, even_out_levels, photo
from testing.server_process import ROOT, assert_same_detections, http_client, roiserve_here
from testing.server_thread import real_source, scene

pytestmark = pytest.mark.usefixtures("seeded_hub")


def example(heading):
    """Runs the code under a heading, and returns what it defines."""
    section = (ROOT / "docs/architecture.md").read_text().split(f"### {heading}\n")[1]
    names = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    return names


@pytest.mark.slow
def test_a_backbone_is_imported_and_gives_torchvisions_answers(tmp_path, monkeypatch):
    monkeypatch.setitem(TRUNKS, "plain_net", example("A backbone")["PLAIN_NET"])
    layers = OrderedDict(stem=nn.Conv2d(3, 16, 5, 4, 2), relu0=nn.ReLU())
    for stage in (1, 2, 3):
        layers[f"down{stage}"] = nn.Conv2d(8 << stage, 16 << stage, 3, 2, 1)
        layers[f"relu{stage}"] = nn.ReLU()
    outputs = {f"relu{stage}": str(stage) for stage in range(4)}
    backbone = BackboneWithFPN(nn.Sequential(layers), outputs, [16, 32, 64, 128], 64)
    model = FasterRCNN(backbone, 8, **source_models.SMALL).eval()
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    weights = seeding.seeded_weights(shapes, {})
    model.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    even_out_levels(model.backbone)
    torch.save(model.state_dict(), tmp_path / "model.pth")

    flags = ("--out", tmp_path / "out", *source_models.SMALL_FLAGS)
    assert "on plain_net" in roiserve_here("import", tmp_path / "model.pth", *flags)
    source_models.assert_matches_torchvision(tmp_path / "out", model)


def test_a_family_is_saved_and_served(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "best-cell", family := example("A family")["BEST_CELL"])
    sizes = {"short_side": 128, "long_side": 256, "canvas_step": 32, "reduced_decoding": False}
    spec = family.spec(
        format_version=2,
        family="best-cell",
        labels=["bright"],
        thresholds={"min_score": 0.5, "iou_threshold": 0.5, "max_boxes": 1},
        preprocessing=sizes | {"mean": [0] * 3, "std": [255] * 3},
        cell_side=32,
    )
    detector = family.build(spec)
    nn.init.constant_(detector.classifier.weight, 1e-3)
    save_model(tmp_path, spec, detector)

    image = Image.new("RGB", (192, 128))
    image.paste("white", (96, 32, 128, 64))
    with load(tmp_path, "cpu", "fp32") as model:
        (found,) = model.detect(image).detections
    assert (found.label, found.box) == ("bright", (96, 32, 128, 64))


@pytest.mark.slow
def test_an_instance_head_reaches_the_open_inference_protocol(model_folder, monkeypatch):
    head = example("An instance head")["CentreHead"]

    def build(spec):
        stages = dict(build_trained(spec).named_children())
        return TwoStageDetector(**stages, instance_heads=[head()])

    monkeypatch.setitem(FAMILIES, "rfcn", replace(FAMILIES["rfcn"], build=build))
    data = [base64.b64encode(encode(photo(256, 192))).decode()]
    request = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}]}
    source = real_source(model_folder)
    with scene(source) as s, http_client(s.server.http_url) as http:
        declared = http.get("v2/models/seeded").json()["outputs"][-1]
        outputs = http.post("v2/models/seeded/infer", json=request).json()["outputs"]
    assert declared == {"name": "centres", "datatype": "FP32", "shape": [-1, 2]}
    arrays = {one["name"]: np.reshape(one["data"], one["shape"]) for one in outputs}
    centres = (arrays["boxes"][:, :2] + arrays["boxes"][:, 2:]) / 2
    assert len(centres) > 3
    np.testing.assert_allclose(arrays["centres"], centres / 2, atol=1e-3)  # the model sees half


@pytest.mark.slow
def test_an_engine_gives_the_usual_answers(model_folder):
    eager = example("An engine")["EagerEngine"](load_model(str(model_folder)), Plan())
    usual = open_engine(str(model_folder), "cpu", PlanOptions("torch", "fp32"))
    (ours,), (expected,) = (source_models.answers_of(x, photo(256, 192)) for x in (eager, usual))
    assert len(expected) > 3
    assert_same_detections(ours, expected)
