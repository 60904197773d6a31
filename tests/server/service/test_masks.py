"""Masks and keypoints reach the user through every protocol and client."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import roiserve as package
from roiserve.convert.calibrate import calibrate_folder
from roiserve.convert.export import export_folder
from roiserve.convert.importers.rcnn.checking import torchvisions_answer
from roiserve.core.images import RowLimit
from roiserve.engines.factory import open_engine
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode
from roiserve.store.folder import load_model, open_folder
from roiserve_client import Client, Error
from roiserve_client._drawing import _tint
from testing.environment import ON_X86
from testing.seeded import LABELS, encode, photo, torchvision_whole
from testing.server_process import http_client
from testing.server_process import roiserve_here as roiserve
from testing.server_thread import scene
from testing.source_models import assert_same_answer

PICTURE = photo(260, 180)
PHOTO = encode(PICTURE)


@pytest.fixture(scope="module")
def served(folder_of):
    with scene(named_source(str(folder_of("whole")), PlanOptions("torch", "fp32"))) as s:
        yield s.server


@pytest.fixture(scope="module")
def found(served):
    with Client(served.address) as client:
        return client.detect(PHOTO, min_score=0.05).detections


def test_grpc_gives_torchvisions_answers(folder_of, found):
    spec = open_folder(str(folder_of("whole"))).spec
    theirs = torchvisions_answer(torchvision_whole(), PICTURE, spec)
    assert all(one.mask and len(one.keypoints) == 3 for one in [*found, *theirs.detections])
    assert_same_answer(theirs, theirs._replace(detections=found), at_least=20)
    for one in found:
        assert LABELS[one.class_id] == one.label
        np.testing.assert_array_equal(one.mask.to_array(), coco_masks.decode(one.mask.rle))


def test_both_clients_can_ask_for_boxes_only(served, found, either_client):
    bare = [replace(one, mask=None, keypoints=None) for one in found]
    with either_client(served.address) as client:
        assert client.list_models()[0].extra_outputs == ["masks", "keypoints"]
        for boxes_only, expected in ((False, found), (True, bare)):
            options = {"min_score": 0.05, "boxes_only": boxes_only}
            results = [client.detect(PHOTO, **options), *client.detect_batch([PHOTO], **options)]
            results += client.detect_stream([PHOTO], **options)
            assert [result.detections for result in results] == [expected] * 3


def test_http_gives_the_polygons_that_the_client_traces(served, found):
    with http_client(served.http_url) as http:
        plain, traced = (
            http.post(f"v1/detect?min_score=0.05&polygons={asked}", content=PHOTO).json()
            for asked in ("false", "true")
        )
    polygons = [one.pop("polygons") for one in traced["detections"]]
    assert polygons == json.loads(json.dumps([one.mask.polygons() for one in found]))
    assert any(polygons)
    assert (traced.keys(), traced["detections"]) == (plain.keys(), plain["detections"])


def test_an_image_that_is_too_wide_for_masks(served):
    with Client(served.address) as client:
        wide = np.zeros((2, 70_000, 3), np.uint8)
        with pytest.raises(Error, match="Ask for boxes_only"):
            client.detect(wide)
        assert client.detect(wide, boxes_only=True).width == 70_000


def test_http_and_the_command_line(served, found, tmp_path):
    PICTURE.save(tmp_path / "3.png")
    flags = ("--json", "--coco", tmp_path / "r.json", "--draw", tmp_path / "drawn")
    printed = roiserve(
        "detect", tmp_path / "3.png", "--server", served.address, "--min-score=.05", *flags
    )
    with http_client(served.http_url) as http:
        posted = http.post("v1/detect?min_score=0.05", content=PHOTO).json()["detections"]
        bare = http.post("v1/detect?min_score=0.05&boxes_only=true", content=PHOTO).json()
    assert posted == json.loads(printed)[0]["detections"]
    assert [one["mask"] for one in posted] == [one.mask.rle for one in found]
    assert {(one["mask"], one["keypoints"]) for one in bare["detections"]} == {(None, None)}

    rows = json.loads((tmp_path / "r.json").read_text())
    assert [row["segmentation"] for row in rows] == [one.mask.rle for one in found]
    assert rows[0]["keypoints"][3:6] == [*found[0].keypoints[1][:2], 1]
    is_changed = (np.array(Image.open(tmp_path / "drawn/3.png")) != np.array(PICTURE)).any(-1)
    assert is_changed[np.any([one.mask.to_array() for one in found], axis=0)].all()


def test_a_drawn_mask_covers_its_pixels_and_no_others(found):
    for one in found:
        _tint(picture := Image.new("RGB", PICTURE.size), one.mask, (255, 255, 255))
        np.testing.assert_array_equal(np.array(picture).any(-1), one.mask.to_array())


def test_the_open_inference_protocol(served, found):
    def infer(*outputs, **parameters):
        data = [base64.b64encode(PHOTO).decode()]
        request = {
            "inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}],
            "outputs": [{"name": name} for name in outputs],
            "parameters": {"min_score": 0.05, **parameters},
        }
        return http.post("v2/models/whole/infer", json=request).json()

    with http_client(served.http_url) as http:
        *_, masks, keypoints = infer()["outputs"]
        assert http.get("v2/models/whole").json()["outputs"][3:] == [
            {"name": "masks", "datatype": "BYTES", "shape": [-1]},
            {"name": "keypoints", "datatype": "FP32", "shape": [-1, 3, 3]},
        ]
        assert len(infer(boxes_only=True)["outputs"]) == 3
        assert "leaves out masks" in infer("masks", boxes_only="true")["error"]
    assert masks["data"] == [one.mask.counts for one in found]
    assert keypoints["data"] == np.ravel([one.keypoints for one in found]).tolist()


def test_eval_scores_masks(served, found, folder_of, tmp_path):
    """The labels are the model's own answers, so it is perfect until their masks are moved."""

    def evaluate(shift, *model):
        annotations = []
        for one in found:
            rle = coco_masks.encode(np.asfortranarray(np.roll(one.mask.to_array(), shift, axis=1)))
            box = [*one.box[:2], one.box.x2 - one.box.x1, one.box.y2 - one.box.y1]
            segmentation = rle | {"counts": rle["counts"].decode()}
            annotations.append(
                {
                    "image_id": 1,
                    "category_id": one.class_id,
                    "bbox": box,
                    "segmentation": segmentation,
                }
            )
        categories = [{"id": index, "name": name} for index, name in enumerate(LABELS)]
        labels = {"images": [{"id": 1, "file_name": "a.png"}], "categories": categories}
        (tmp_path / "test.json").write_text(json.dumps(labels | {"annotations": annotations}))
        scores = json.loads(roiserve("eval", *model, tmp_path, "--json"))
        return scores["coco"]["map"], scores["mask"]["map"]

    PICTURE.save(tmp_path / "a.png")
    here, there = (folder_of("whole"), "--precision=fp32"), ("whole", "--server", served.address)
    assert evaluate(0, *here) == evaluate(0, *there) == pytest.approx((100, 100))
    boxes, masks = evaluate(40, *here)
    assert (boxes, masks < 20) == (pytest.approx(100), True)


def test_the_cpu_runs_the_heads_only_for_what_is_asked(folder_of):
    model, rows = load_model(str(folder_of("whole"))), []
    model.detector.masks.predictors[0].register_forward_pre_hook(
        lambda _, x: rows.append(len(x[0]))
    )
    engine = CpuEngine(model, Plan())
    image = decode(PHOTO, engine.sizing)
    (everything,) = engine.run([image]).instances
    for limit, count in (
        (RowLimit(max_rows=0), 0),
        (RowLimit(max_rows=11), 11),
        (RowLimit(min_score=everything.scores[2]), 3),
    ):
        rows.clear()
        (some,) = engine.run([replace(image, row_limit=limit)]).instances
        assert sum(rows) == count
        np.testing.assert_allclose(
            some.extras["masks"][:count], everything.extras["masks"][:count], atol=1e-4
        )


def with_a_tie_undone(keypoints, expected):
    """Rounding decides between neighbouring pixels of equal logits. One keypoint may have that."""
    distances = np.abs(keypoints - expected)[..., :2].max(-1)
    is_equal = np.abs(keypoints - expected)[..., 2] < 1e-5
    is_tie = is_equal & (distances > 1) & (distances < 2)  # a pixel is a little under 2 here
    assert is_tie.sum() <= 1
    return np.where(is_tie[..., None], expected, keypoints)


def assert_gives_the_cpus_extras(engine, folder):
    plain = CpuEngine(load_model(str(folder)), Plan())
    images = [decode(encode(photo(260, 180, seed)), plain.sizing) for seed in range(3)]
    images[0] = replace(images[0], row_limit=RowLimit(max_rows=0))
    images[1] = replace(images[1], row_limit=RowLimit(max_rows=5))
    engine.prepare(images)
    for count, image, ours in zip((0, 5, 20), images, engine.run(images).instances, strict=True):
        (expected,) = plain.run([image]).instances
        for name, values in expected[:count].extras.items():
            found = ours[:count].extras[name]
            if name == "keypoints":
                found = with_a_tie_undone(found, values)
            np.testing.assert_allclose(found, values, atol=2e-3)
    assert len(engine.run(images[:1]).instances[0]) == 20


def test_in_onnx_runtime(folder_of, tmp_path):
    export_folder(open_folder(str(folder_of("whole"))), tmp_path / "out")
    engine = open_engine(str(tmp_path / "out"), "cpu", PlanOptions("onnxruntime"))
    assert_gives_the_cpus_extras(engine, folder_of("whole"))


def test_in_cuda_graphs(gpu, folder_of):
    plan = Plan(batch_size=4, graphs=True, tuned_kernels=True, fusion=True)
    engine = CudaEngine(load_model(str(folder_of("whole"))), gpu, plan)
    assert_gives_the_cpus_extras(engine, folder_of("whole"))


@pytest.mark.parametrize("precision", ["bf16", *["int8"] * ON_X86])
def test_the_heads_in_lower_precision(folder_of, found, tmp_path, precision):
    open_folder(str(folder_of("whole"))).copy_to(tmp_path)
    PICTURE.save(tmp_path / "a.png")
    calibrate_folder(tmp_path, [tmp_path / "a.png"])
    with package.load(tmp_path, "cpu", precision) as model:
        rounded = model.detect(PHOTO, min_score=0.05).detections
    overlaps = coco_masks.iou(
        *([one.mask.rle for one in side] for side in (found, rounded)), [0] * len(rounded)
    )
    assert np.median(overlaps.max(1)) > 0.7
