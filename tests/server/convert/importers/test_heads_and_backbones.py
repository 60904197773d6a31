"""Masks, keypoints, cascades and other backbones arrive whole, in both engines."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import keypoint_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import roiserve as package
from roiserve.core.errors import ModelError
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from testing import exports
from testing.seeded import seed_weights
from testing.server_process import roiserve_here as roiserve
from testing.source_models import (
    SMALL,
    SMALL_FLAGS,
    assert_agree_whole,
    assert_matches_torchvision,
    photo,
    recorded_answer,
    restore_recorded,
    torchvision_model,
    torchvision_predictions,
)

FEW = SMALL | {"box_detections_per_img": 20}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("detectron2_mask_group_norm", "Mask R-CNN, on resnet50 with GroupNorm"),
        ("detectron2_cascade_mask_resnext", "Cascade Mask R-CNN, on resnext50_32x4d"),
        ("detectron2_keypoint", "Keypoint R-CNN, on resnet50"),
        ("detectron2_mask_unusual", "Mask R-CNN, on resnet50"),
        ("mmdetection_mask_group_norm", "Mask R-CNN, on resnet50 with GroupNorm"),
        ("mmdetection_cascade_mask_resnext", "Cascade Mask R-CNN, on resnext50_32x4d"),
        ("mmdetection_mask_unusual", "Mask R-CNN, on resnet50"),
    ],
)
def test_files_that_the_frameworks_own_savers_wrote(tmp_path, monkeypatch, caplog, name, kind):
    exports.export_in_this_process(monkeypatch)
    answers = restore_recorded(name, tmp_path)
    printed = roiserve("import", tmp_path / "model.pth", "--out", tmp_path / "out")
    assert f"'s {kind}." in printed
    assert "guessed" not in printed
    assert "warning" not in caplog.text
    engines = ["torch", "onnxruntime"] if name == "mmdetection_cascade_mask_resnext" else ["torch"]
    for engine_name in engines:
        engine = open_engine(str(tmp_path / "out"), "cpu", PlanOptions(engine_name, "fp32"))
        for size, answer in answers.items():
            assert_agree_whole(engine, photo(*size), recorded_answer(answer, size, engine.spec))
    assert engine.spec.labels[1] == ("bee" if name.startswith("mmdetection") else "1")


@pytest.mark.hub
def test_torchvisions_keypoints(tmp_path):
    head = keypoint_rcnn.KeypointRCNNHeads(256, [64] * 8)
    predictor = keypoint_rcnn.KeypointRCNNPredictor(64, 17)
    parts = {"keypoint_head": head, "keypoint_predictor": predictor}
    model = torchvision_model("resnet18", 2, detection.KeypointRCNN, **parts, **SMALL)
    torch.save(model.state_dict(), tmp_path / "x.pth")
    photo(200, 300).save(tmp_path / "mine.jpg")
    flags = ("--out", tmp_path / "out", "--check", tmp_path / "mine.jpg", *SMALL_FLAGS)
    assert "pixels in a keypoint" in roiserve("import", tmp_path / "x.pth", *flags)
    assert_matches_torchvision(tmp_path / "out", model)


@pytest.mark.slow
def test_torchvisions_group_norm(tmp_path):
    model = torchvision_model("resnet18", norm=partial(nn.GroupNorm, 16), **FEW)
    package.import_torchvision(model, tmp_path / "out")
    assert assert_matches_torchvision(tmp_path / "out", model).backbone.norm_groups == 16


@pytest.mark.hub
def test_a_stem_of_one_channel(tmp_path):
    model = torchvision_model("resnet18", image_mean=[0.4], image_std=[0.2], **SMALL)
    stem = model.backbone.body.conv1
    stem.weight = nn.Parameter(stem.weight.sum(1, keepdim=True))
    torch.save(model.state_dict(), tmp_path / "x.pth")
    (grey := photo(200, 300).convert("L")).save(tmp_path / "grey.png")
    flags = ("--mean=102", "--std=51", "--check", tmp_path / "grey.png", *SMALL_FLAGS)
    assert "They agree" in roiserve(
        "import", tmp_path / "x.pth", "--out", tmp_path / "file", *flags
    )
    package.import_torchvision(model, tmp_path / "live")
    for folder in ("file", "live"):
        engine = open_engine(str(tmp_path / folder), "cpu", PlanOptions("torch", "fp32"))
        assert_agree_whole(engine, grey, torchvision_predictions(model, grey, engine.spec))


class OddBackbone(nn.Module):
    """Two maps with no pyramid, whose sides do not divide the canvas's."""

    out_channels = 24

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, 24, 9, 8), nn.BatchNorm2d(24), nn.SiLU())
        self.coarse = nn.Sequential(nn.Conv2d(24, 24, 3, 2), nn.GELU())

    def forward(self, pixels):
        fine = self.fine(pixels)
        return OrderedDict(fine=fine, coarse=self.coarse(fine))


def on_another_backbone(backbone):
    model = detection.MaskRCNN(
        backbone,
        4,
        rpn_anchor_generator=AnchorGenerator([(16, 32), (64, 128)], [(0.5, 1, 2)] * 2),
        box_roi_pool=MultiScaleRoIAlign(["fine", "coarse"], 7, 2, canonical_scale=80),
        mask_roi_pool=MultiScaleRoIAlign(["coarse"], 14, 2),
        **FEW,
    )
    return seed_weights(model)


@pytest.mark.slow
def test_any_other_backbone_is_exported_under_our_heads(tmp_path):
    model = on_another_backbone(OddBackbone())
    package.import_torchvision(model, tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"model.json", "model.onnx"}
    assert_matches_torchvision(tmp_path / "out", model, engine="auto")
    with pytest.raises(ModelError, match="only --engine onnxruntime can run it"):
        open_engine(str(tmp_path / "out"), "cpu", PlanOptions("torch"))


@pytest.mark.slow
def test_a_backbone_that_cannot_be_exported_is_refused(tmp_path):
    class Branching(OddBackbone):
        def forward(self, pixels):
            return super().forward(pixels if pixels.mean() > 0 else -pixels)

    with pytest.raises(ModelError, match="PyTorch cannot export it"):
        package.import_torchvision(on_another_backbone(Branching()), tmp_path / "out")
    (broken := on_another_backbone(OddBackbone())).backbone.fine[0].bias.data[0] = torch.nan
    with pytest.raises(ModelError, match="its backbone gives NaN"):
        package.import_torchvision(broken, tmp_path / "out")
    assert not any(tmp_path.iterdir())
