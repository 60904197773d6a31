"""Imported models give their sources' answers."""

import argparse
import json
import re
import sys
import types

import pytest
import torch
from torchvision.models import detection, get_model_weights
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import roiserve as package
from roiserve.core.errors import ModelError
from roiserve.core.instances import Detection
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from testing import source_models
from testing.server_process import roiserve_here as roiserve
from testing.source_models import (
    SMALL,
    SMALL_FLAGS,
    answers_of,
    assert_agree,
    assert_agree_whole,
    assert_matches_torchvision,
    photo,
    recorded,
    torchvision_model,
    torchvision_predictions,
)

pytestmark = pytest.mark.hub


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def older_spelling(weights):
    def older(key):
        key = re.sub(
            r"mask_head\.(\d)\.0", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}", key
        )
        return re.sub(r"(_blocks\.\d)\.0", r"\1", key).replace("rpn.head.conv.0.0", "rpn.head.conv")

    return {older(key): value for key, value in weights.items()}


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("maskrcnn_resnet50_fpn", older_spelling),
        ("maskrcnn_resnet50_fpn_v2", lambda w: {"model": w, "args": argparse.Namespace(lr=1)}),
        ("fasterrcnn_mobilenet_v3_large_fpn", lambda w: prefixed("module.", w)),
        ("resnet18", lambda w: {"state_dict": prefixed("model.", w), "epoch": 3}),
        ("resnet34", lambda w: {"model_state_dict": w}),
        ("resnet152", lambda w: w),
        ("resnext50_32x4d", lambda w: w),
    ],
)
def test_torchvision_files(tmp_path, name, wrap):
    model = torchvision_model(name, **SMALL)
    zipped = wrap is not older_spelling
    torch.save(wrap(model.state_dict()), tmp_path / "x.pth", _use_new_zipfile_serialization=zipped)
    photo(200, 300).save(tmp_path / "mine.jpg")
    arguments = ("--out", tmp_path / "out", "--check", tmp_path / "mine.jpg", *SMALL_FLAGS)
    printed = roiserve("import", tmp_path / "x.pth", *arguments)
    assert "guessed  --anchor-sizes 32,64,128,256,512" in printed
    assert "given    --short-side 160" in printed
    assert "It cannot see a wrong setting" in printed
    assert "They agree" in printed
    spec = assert_matches_torchvision(tmp_path / "out", model)
    assert spec.labels == tuple("1234567")


def test_flags_supply_what_a_file_cannot(tmp_path):
    anchors = AnchorGenerator([(size, size * 1.5) for size in (8, 16, 32, 64, 128)], [(1, 3)] * 5)
    normalising = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.2] * 3}
    model = torchvision_model("resnet18", 5, rpn_anchor_generator=anchors, **normalising, **SMALL)
    detection._utils.overwrite_eps(model, 1e-3)
    torch.save(model.state_dict(), tmp_path / "x.pth")
    (tmp_path / "labels.txt").write_text(
        "\ufeff__background__\r\nred fox \r\n\r\nhare\na\nb\nc", "utf-8"
    )
    command = ("import", tmp_path / "x.pth", "--out", tmp_path / "out", *SMALL_FLAGS)
    with pytest.raises(ModelError, match=r"has 4 anchors a cell .* --anchor-sizes"):
        roiserve(*command)
    flags = ("--anchor-sizes=8,12,16,24,32,48,64,96,128,192", "--anchor-ratios=1,3")
    more = ("--mean=51,102,153", "--std=51,51,51", "--epsilon=1e-3")
    roiserve(*command, *flags, *more, "--labels", tmp_path / "labels.txt")
    assert assert_matches_torchvision(tmp_path / "out", model).labels[:2] == (
        "red fox",
        "hare",
    )


def test_a_live_model_brings_its_own_settings(tmp_path):
    model = torchvision_model(
        "resnet18",
        **SMALL | {"rpn_post_nms_top_n_test": 90, "rpn_nms_thresh": 0.6, "rpn_score_thresh": 0.3},
        rpn_anchor_generator=AnchorGenerator([[20 * i] for i in range(1, 6)], [[0.7, 1.2]] * 5),
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 5, 0, canonical_scale=100),
        box_score_thresh=0.1,
        box_nms_thresh=0.4,
        box_detections_per_img=30,
        bbox_reg_weights=(8, 8, 4, 4),
        size_divisible=64,
    )
    detection._utils.overwrite_eps(model, 1e-3)
    package.import_torchvision(model.train(), tmp_path / "out", labels=list("abcdefg"))
    assert model.training
    spec = assert_matches_torchvision(tmp_path / "out", model.eval())
    assert (spec.labels[0], spec.thresholds.max_boxes) == ("a", 30)


def test_a_live_head_that_computes_something_else_is_refused(tmp_path):
    model = torchvision_model("resnet18")
    model.rpn.head.conv[0][1] = torch.nn.SiLU()
    with pytest.raises(ModelError, match=r"proposal head .* computes something else"):
        package.import_torchvision(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_what_a_live_import_leaves_out_gets_a_warning(tmp_path):
    class Own(detection.FasterRCNN):
        def forward(self, images):
            return self.counter(super().forward(images))

    model = torchvision_model("resnet18", kind=Own, **SMALL)
    model.counter = torch.nn.Linear(2, 2)
    model.roi_heads.mask_head = torch.nn.Conv2d(1, 1, 1)
    with pytest.warns(UserWarning, match="left out") as warnings:
        package.import_torchvision(model, tmp_path / "out")
    for warning, part in zip(warnings, ("'counter'", "Own.forward", "masks"), strict=True):
        assert part in str(warning.message)


@pytest.fixture
def in_torchvisions_cache(tmp_path, monkeypatch):
    """Puts seeded weights where torchvision would have downloaded COCO's."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)

    def put(name):
        weights = torchvision_model(name, 90).state_dict()
        file = cache / get_model_weights(name).COCO_V1.url.rpartition("/")[2]
        torch.save({key: value for key, value in weights.items() if "num_batches" not in key}, file)
        return file

    return put


@pytest.mark.parametrize(
    ("name", "short_side"),
    [("fasterrcnn_resnet50_fpn", 800), ("fasterrcnn_mobilenet_v3_large_320_fpn", 320)],
)
def test_coco_weights_by_name(tmp_path, in_torchvisions_cache, name, short_side):
    in_torchvisions_cache(name)
    roiserve("import", name, "--out", tmp_path / "out")

    engine = open_engine(str(tmp_path / "out"), "cpu", PlanOptions("torch", "fp32"))
    model, spec, image = (
        getattr(detection, name)(weights="COCO_V1").eval(),
        engine.spec,
        photo(100, 400),
    )
    assert_agree_whole(engine, image, torchvision_predictions(model, image, spec))
    assert spec.preprocessing.short_side == short_side
    ids = dict(zip(spec.labels, spec.coco_ids, strict=True))
    assert (len(ids), ids["person"], ids["stop sign"], ids["toothbrush"]) == (80, 1, 13, 90)


def test_a_name_is_served_in_one_step_and_cached(tmp_path, in_torchvisions_cache):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    download = in_torchvisions_cache(name)
    with package.load(name, "cpu", "fp32") as model:
        first = model.detect(photo(100, 400), min_score=0.05)
    download.write_bytes(b"the cached folder needs this no more")
    photo(100, 400).save(tmp_path / "7.png")
    with package.load(name, "cpu", "fp32") as model:
        (served,) = model.list_models()
        results = model.detect_folder(tmp_path / "7.png", min_score=0.05, coco=tmp_path / "r.json")
    assert list(results.values()) == [first]
    assert (served.name, len(served.labels)) == (name, 80)
    categories = get_model_weights(name).COCO_V1.meta["categories"]
    written = [
        categories[row["category_id"]] for row in json.loads((tmp_path / "r.json").read_text())
    ]
    assert written == [one.label for one in first.detections] != []


def save_as_mmdetection(weights, path, style, monkeypatch):
    """With bookkeeping of a class that cannot be imported when it is read."""
    module = types.ModuleType("mmengine.logging")
    module.HistoryBuffer = type("HistoryBuffer", (), {"__module__": module.__name__})
    history = module.HistoryBuffer()
    history.count = 3
    meta = {"cfg": f"model = dict(backbone=dict(style='{style}'))"}
    meta["dataset_meta"] = {"classes": tuple(f"thing {i}" for i in range(80))}
    tensors = {key: torch.from_numpy(value) for key, value in weights.items()}
    with monkeypatch.context() as patch:
        for name in ("mmengine", module.__name__):
            patch.setitem(sys.modules, name, module)
        torch.save({"meta": meta, "state_dict": tensors, "message_hub": [history]}, path)


@pytest.mark.parametrize(
    "name",
    [f"{origin}_r{depth}" for origin in ("detectron2", "mmdetection") for depth in (50, 101)]
    + ["mmdetection_r50_caffe"],
)
def test_detectron2_and_mmdetection(tmp_path, monkeypatch, name):
    weights, answers = recorded(name)
    if name.startswith("detectron2"):
        source_models.save_as_detectron2(weights, tmp_path / "x")
    else:
        style = "caffe" if "caffe" in name else "pytorch"
        save_as_mmdetection(weights, tmp_path / "x", style, monkeypatch)
    roiserve("import", tmp_path / "x", "--out", tmp_path / "out")
    engine = open_engine(str(tmp_path / "out"), "cpu", PlanOptions("torch", "fp32"))
    names = engine.spec.labels
    assert names[79] == ("79" if name.startswith("detectron2") else "thing 79")
    for size, rows in answers.items():
        expected = [Detection(names[int(label)], score, box) for label, score, *box in rows]
        assert_agree(*answers_of(engine, photo(*size)), expected, engine.spec, at_least=50)
