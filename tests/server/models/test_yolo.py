import json
import re
import struct
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou, clip_boxes_to_image

from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.core.errors import ModelError
from roiserve.core.images import DecodedImage, Size
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.planner import choose_plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.images.decoder import decode_file
from roiserve.store.folder import Model, open_folder
from roiserve_client import Client
from testing import seeded, source_models
from testing.darknet import SMALL_CFG, write_weights
from testing.server_process import assert_same_detections, roiserve_here, running_server


@pytest.fixture
def small(tmp_path):
    cfg = tmp_path / "small.cfg"
    cfg.write_text(SMALL_CFG)
    return cfg, write_weights(cfg, tmp_path / "small.weights")


def assert_as_opencv(cfg, weights):
    """Every prior's objectness, and the best boxes with their scores."""
    import cv2  # which `make gpu-check` does without

    spec, detector = from_darknet(cfg, weights, None, None)
    canvas = spec.preprocessing
    picture = np.array(seeded.photo(canvas.width, canvas.height))
    pixels = torch.from_numpy(picture).permute(2, 0, 1)[None] / 255
    theirs = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    theirs.setInput(pixels.contiguous().numpy())
    rows = torch.from_numpy(np.concatenate(theirs.forward(theirs.getUnconnectedOutLayersNames())))
    with torch.no_grad():
        grids = detector.backbone(pixels)
    logits = torch.cat([grid[0].permute(1, 2, 0).reshape(-1, rows.shape[1]) for grid in grids])
    assert rows[:, 4].std() > 0.02
    assert_close(logits[:, 4].sigmoid(), rows[:, 4], atol=1e-3, rtol=0)

    engine = CpuEngine(Model("seeded", spec, detector, ""), Plan())
    (found,) = source_models.answers_of(engine, Image.fromarray(picture))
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
    cfg.write_text(
        re.sub(r"height ?= ?\d+", "height=160", re.sub(r"width ?= ?\d+", "width=224", text))
    )
    assert_as_opencv(cfg, write_weights(cfg, tmp_path / "large.weights"))
    (tmp_path / "large.weights").unlink()


@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yolo-fastest-1.1-xl"])
def test_real_weights_give_opencvs_detections(shared, tmp_path, name):
    folder = shared / "yolo"
    files = (folder / f"{name}.cfg", folder / f"{name}.weights", folder / "coco.names")
    roiserve_here("import", *files, "--out", tmp_path / "it")
    expected = json.loads((folder / "expected.json").read_text())["models"][name]["images"]
    for kind in ("torch", "onnxruntime"):
        engine = open_engine(str(tmp_path / "it"), "cpu", PlanOptions(kind, "fp32"))
        for photo, answer in expected.items():
            (found,) = engine.run([decode_file(folder / photo, engine.sizing)]).instances
            assert sum(one.score > 0.27 for one in found) <= len(answer["detections"])
            for wanted in answer["detections"]:
                box = box_convert(torch.tensor([wanted["xywh"]]), "xywh", "xyxy")
                box = clip_boxes_to_image(box, (answer["height"], answer["width"]))
                assert any(
                    one.label == wanted["label"]
                    and abs(one.score - wanted["score"]) < 0.02
                    and box_iou(box, torch.tensor([one.box])) > 0.95
                    for one in found
                )


def test_it_is_served_in_batches_with_class_filters(small, tmp_path):
    (tmp_path / "x.names").write_text("cat\r\ndog\r\n\r\n")
    roiserve_here("import", *small, tmp_path / "x.names", "--out", tmp_path / "pets")
    photos = [seeded.photo(*size, seed) for seed, size in enumerate([(90, 40), (50, 300)] * 3)]
    with running_server(tmp_path / "pets", "--device=cpu") as it, Client(it.address) as client:
        assert client.list_models()[0].family == "yolov3"
        assert it.metric("roiserve_model_info", engine="onnxruntime", precision="fp32") == 1
        for photo, result in zip(photos, client.detect_batch(photos, min_score=0.2), strict=True):
            assert {one.label for one in result.detections} == {"cat", "dog"}
            assert_same_detections(result.detections, client.detect(photo, None, 0.2).detections)
        dogs = client.detect(photos[0], min_score=0.01, labels=["dog"]).detections
        assert {one.label for one in dogs} == {"dog"}


def test_exporting_at_a_load_leaves_other_models_alone(small, tmp_path):
    roiserve_here("import", *small, "--out", tmp_path / "it")
    other, photo = (
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions("torch", "fp32")),
        seeded.photo(50, 40),
    )
    expected = list(*source_models.answers_of(other, photo))
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(open_engine, str(tmp_path / "it"), "cpu")
        while not wait([loading], timeout=0.05).done:
            assert list(*source_models.answers_of(other, photo)) == expected
    assert (loading.result().plan.engine, loading.result().digest) == ("onnxruntime", other.digest)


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


def test_auto_stays_in_float32_on_a_cpu_and_int8_is_explained(small, tmp_path):
    roiserve_here("import", *small, "--out", tmp_path / "it")
    assert (
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions(engine="torch")).plan.precision
        == "fp32"
    )
    with pytest.raises(ModelError, match="yolov3 model has no int8 form"):
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions(precision="int8"))


def test_a_large_yolo_takes_onnx_runtime_only_where_pytorch_has_no_winograd(tmp_path, monkeypatch):
    (cfg := tmp_path / "dense.cfg").write_text(SMALL_CFG.replace("groups=8", "groups=1"))
    roiserve_here(
        "import", cfg, write_weights(cfg, tmp_path / "w.weights"), "--out", tmp_path / "it"
    )
    folder = open_folder(str(tmp_path / "it"))
    given = (folder, folder.load, torch.device("cpu"), PlanOptions())
    assert choose_plan(*given) == Plan("torch", "fp32", 4)
    folder.graph.touch()
    for has_onednn, engine in ((True, "torch"), (False, "onnxruntime")):
        monkeypatch.setattr("roiserve.engines.planner.has_onednn", lambda has=has_onednn: has)
        assert choose_plan(*given) == Plan(engine, "fp32", 4)


def test_crlf_comments_and_the_old_header_change_nothing(small, tmp_path):
    cfg, weights = small
    expected = from_darknet(cfg, weights, None, None)
    typed = SMALL_CFG.replace("=", " = ").replace("\n", " # why\r\n; aside\r\n")
    cfg.write_bytes(typed.encode("utf-8-sig"))
    weights.write_bytes(struct.pack("<4i", 0, 1, 0, 99) + weights.read_bytes()[20:])
    spec, detector = from_darknet(cfg, weights, None, None)
    assert spec == expected[0]
    assert_close(detector.state_dict(), expected[1].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[dropout]", "[reorg]", r"\[reorg\] on line \d+ is not supported"),
        ("activation=relu", "activation=mish", "has activation=mish"),
        ("layers=-4", "layers=-4\ngroups=2", "has groups=2"),
        ("layers=-4", "layers=40", r"line \d+ reads layer 40, but only 12 come before"),
        ("layers=-4", "layers=-40", r"line \d+ reads layer -40"),
        ("layers=-4", "layers=-1", "reads a yolo layer's output"),
        ("groups=8", "groups=8\nshare_index=0", "has share_index=0"),
        ("groups=8", "groups=8\nstride_x=2", "has stride_x=2"),
        ("width=96", "width=100", "a width and height that 32 divides"),
        ("filters=12\nsize=3", "filters=20000\nsize=63", "is cut short"),
        ("from=-3", "from=0", r"\(shortcut\) cannot take maps"),
        ("classes=2", "classes=3", "3 labels need 16"),
        ("mask=2,3", "mask=2,9", "for each anchor in its mask"),
        ("width=96", "width=wide", "has width=wide"),
        ("filters=12", "filters=24", "is cut short, or belongs to another configuration"),
        ("filters=12", "filters=6", r"holds [\d,]+ weights, but the layers need"),
    ],
)
def test_what_cannot_be_imported_is_named(small, tmp_path, old, new, cause):
    small[0].write_text(SMALL_CFG.replace(old, new))
    with pytest.raises(ModelError, match=cause):
        roiserve_here("import", *small, "--out", tmp_path / "it")
    assert not (tmp_path / "it").exists()
