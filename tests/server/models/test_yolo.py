"""YOLO's answers, against OpenCV's and through the server."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou, clip_boxes_to_image

from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.core.images import DecodedImage, Size
from roiserve.engines.factory import open_engine
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.images.decoder import decode_file
from roiserve.store.folder import Model
from testing import darknet, exports, seeded, source_models
from testing.darknet import write_weights
from testing.server_process import assert_same_detections, roiserve_here
from testing.server_thread import scene


@pytest.fixture
def small(tmp_path):
    return darknet.write_small(tmp_path)


def assert_as_opencv(cfg, weights):
    """Every prior's objectness, and the best boxes with their scores."""
    import cv2  # which `make gpu-check` does without

    spec, detector = from_darknet(cfg, weights, None, None)
    canvas = spec.preprocessing
    image = np.array(seeded.photo(canvas.width, canvas.height))
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None] / 255
    theirs = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    theirs.setInput(pixels.contiguous().numpy())
    rows = torch.from_numpy(np.concatenate(theirs.forward(theirs.getUnconnectedOutLayersNames())))
    with torch.no_grad():
        grids = detector.backbone(pixels)
    logits = torch.cat([grid[0].permute(1, 2, 0).reshape(-1, rows.shape[1]) for grid in grids])
    assert rows[:, 4].std() > 0.02
    assert_close(logits[:, 4].sigmoid(), rows[:, 4], atol=1e-3, rtol=0)

    engine = CpuEngine(Model("seeded", spec, detector, ""), Plan())
    (found,) = source_models.answers_of(engine, Image.fromarray(image))
    sides = torch.tensor([canvas.width, canvas.height] * 2)
    boxes = (box_convert(rows[:, :4], "cxcywh", "xyxy").clamp(0, 1)) * sides
    assert len(found) > 10
    for one in found[:10]:
        alike = (boxes - torch.tensor(one.box)).abs().amax(1) < 0.5
        assert ((rows[alike, 5 + int(one.label)] - one.score).abs() < 1e-3).any()


def test_every_kind_of_layer_gives_opencvs_numbers(small):
    assert_as_opencv(*small)


@pytest.mark.parametrize("name", ["yolov3", "yolov3-tiny", "yolov3-spp"])
def test_the_large_networks_give_opencvs_numbers(shared, tmp_path, name):
    cfg = tmp_path / "large.cfg"
    text = (shared / "yolo" / f"{name}.cfg").read_text()
    text = re.sub(r"height ?= ?\d+", "height=160", re.sub(r"width ?= ?\d+", "width=224", text))
    # The same layers at a quarter of their width, but for the outputs, which have 255 channels.
    cfg.write_text(re.sub(r"filters=(?!255)(\d+)", lambda n: f"filters={int(n[1]) // 4}", text))
    assert_as_opencv(cfg, write_weights(cfg, tmp_path / "large.weights"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engines"),
    [("yolo-fastest-1.1", ["torch", "onnxruntime"]), ("yolo-fastest-1.1-xl", ["torch"])],
)
def test_real_weights_give_opencvs_detections(shared, tmp_path, monkeypatch, name, engines):
    exports.export_in_this_process(monkeypatch)
    folder = shared / "yolo"
    files = (folder / f"{name}.cfg", folder / f"{name}.weights", folder / "coco.names")
    roiserve_here("import", *files, "--out", tmp_path / "it")
    expected = json.loads((folder / "expected.json").read_text())["models"][name]["images"]
    for kind in engines:
        engine = open_engine(str(tmp_path / "it"), "cpu", PlanOptions(kind, "fp32"))
        for file, answer in expected.items():
            (found,) = engine.run([decode_file(folder / file, engine.sizing)]).instances
            assert sum(one.score > 0.27 for one in found) <= len(answer["detections"])
            for theirs in answer["detections"]:
                box = box_convert(torch.tensor([theirs["xywh"]]), "xywh", "xyxy")
                box = clip_boxes_to_image(box, (answer["height"], answer["width"]))
                assert any(
                    one.label == theirs["label"]
                    and abs(one.score - theirs["score"]) < 0.02
                    and box_iou(box, torch.tensor([one.box])) > 0.95
                    for one in found
                )


@pytest.mark.slow
def test_it_is_served_in_batches_with_class_filters(small, tmp_path, monkeypatch):
    exports.export_in_this_process(monkeypatch)
    (tmp_path / "x.names").write_text("cat\r\ndog\r\n\r\n")
    roiserve_here("import", *small, tmp_path / "x.names", "--out", tmp_path / "pets")
    images = [seeded.photo(*size, seed) for seed, size in enumerate([(90, 40), (50, 300)] * 3)]
    with scene(named_source(str(tmp_path / "pets"), PlanOptions())) as s:
        client = s.client
        assert client.list_models()[0].family == "yolov3"
        assert s.server.metric("roiserve_model_info", engine="onnxruntime", precision="fp32") == 1
        for image, result in zip(images, client.detect_batch(images, min_score=0.2), strict=True):
            assert {one.label for one in result.detections} == {"cat", "dog"}
            assert_same_detections(result.detections, client.detect(image, None, 0.2).detections)
        dogs = client.detect(images[0], min_score=0.01, labels=["dog"]).detections
        assert {one.label for one in dogs} == {"dog"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_letterboxed_image_lies_in_the_middle_of_grey(small, tmp_path, device):
    roiserve_here("import", *small, "--letterbox", "--out", tmp_path / "it")
    engine, narrow = (
        open_engine(str(tmp_path / "it"), device, PlanOptions("torch", "fp32")),
        seeded.photo(41, 64),
    )
    canvas = np.full((64, 96, 3), 127.5, np.float32)
    canvas[:, 27:68] = narrow
    size = Size(64, 96)
    (by_hand,) = engine.run([DecodedImage(canvas, size, size, size)]).instances
    (found,) = source_models.answers_of(engine, narrow)
    inside = [one for one in by_hand if 27 < one.box[0] < one.box[2] < 68]
    assert inside
    for one in inside:
        moved = pytest.approx(np.subtract(one.box, [27, 0, 27, 0]), abs=0.01)
        assert any(np.array(other.box) == moved for other in found)
    for width in (41, 2):
        (found,) = source_models.answers_of(engine, seeded.photo(width, 64))
        assert found
        assert all(0 <= one.box[0] < one.box[2] <= width for one in found)
