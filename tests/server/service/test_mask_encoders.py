"""Masks and keypoints reach the user through every protocol, and their encoding is bounded."""

import asyncio
import base64
import json
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from roiserve.core.errors import RequestError, TooLargeError
from roiserve.core.images import Size
from roiserve.core.instances import Instances
from roiserve.core.masks import MaskPasteConfig, encode_masks
from roiserve.service import mask_encoders
from roiserve.service.admission import Admission
from roiserve.store.folder import open_folder
from roiserve_client import Client, Error
from roiserve_client._drawing import _tint
from testing.seeded import LABELS, encode, photo, torchvision_whole
from testing.server_process import http_client
from testing.server_process import roiserve_here as roiserve
from testing.server_thread import real_source, scene
from testing.source_models import assert_same_answer, torchvision_predictions

RULE = MaskPasteConfig(0.5, whole_pixels=False)


def objects(count, width):
    maps = np.random.default_rng(0).random((count, 28, 28), np.float32)
    boxes = np.float32([[0, 0, width, 900]] * count)
    return Instances(
        boxes, np.ones(count, np.float32), np.zeros(count, int), ["a"], {"masks": maps}
    )


async def encode_in_steps(instances, width, max_bytes=1 << 30):
    with (
        closing(mask_encoders.MaskEncoders()) as encoders,
        Admission(9, max_bytes).admit("me", 0, 0) as permit,
    ):
        return await encoders.encode(instances, Size(1000, width), RULE, permit)


def test_steps_change_no_mask():
    many = objects(25, 1500)
    whole = encode_masks(many.extras["masks"], many.boxes, Size(1000, 1500), RULE)
    assert asyncio.run(encode_in_steps(many, 1500)) == whole


def steps_before_leaving(monkeypatch, step_name, call):
    """The size of each step that runs, if the caller leaves during the first."""
    steps, has_started, may_end = [], threading.Event(), threading.Event()

    def held(items, *_):
        steps.append(len(items))
        has_started.set()
        may_end.wait()
        return [""] * len(items)

    async def leave():
        task = asyncio.create_task(call)
        await asyncio.to_thread(has_started.wait)
        task.cancel()
        may_end.set()
        await asyncio.wait([task])

    monkeypatch.setattr(mask_encoders, step_name, held)
    asyncio.run(leave())
    return steps


def test_it_stops_within_one_wide_mask_of_its_caller_leaving(monkeypatch):
    call = encode_in_steps(objects(100, 65_000), 65_000)
    assert steps_before_leaving(monkeypatch, "encode_masks", call) == [1]


async def trace(texts):
    with (
        closing(mask_encoders.MaskEncoders()) as encoders,
        Admission(9, 99).admit("me", 0, 0) as permit,
    ):
        return await encoders.masks_to_polygons(texts, Size(10, 10), permit)


def test_tracing_stops_with_its_caller(monkeypatch):
    assert steps_before_leaving(monkeypatch, "_trace", trace(["1" * 9000] * 100)) == [1]


def test_tracing_is_bounded():
    for texts in (["1" * 100_001], ["1" * 100_000] * 11):
        with pytest.raises(RequestError, match="trace the masks in the client"):
            asyncio.run(trace(texts))
    with pytest.raises(TooLargeError):
        asyncio.run(trace(["1" * 100]))


def test_the_text_counts_towards_the_queues_bytes():
    with pytest.raises(TooLargeError):
        asyncio.run(encode_in_steps(objects(25, 1500), 1500, max_bytes=100_000))


PICTURE = photo(260, 180)

PHOTO = encode(PICTURE)


@pytest.fixture(scope="module")
def served(folder_of):
    with scene(real_source(folder_of("whole"))) as s:
        yield s.server


@pytest.fixture(scope="module")
def found(served):
    with Client(served.address) as client:
        return client.detect(PHOTO, min_score=0.05).detections


@pytest.mark.slow
def test_grpc_gives_torchvisions_answers(folder_of, found):
    spec = open_folder(str(folder_of("whole"))).spec
    theirs = torchvision_predictions(torchvision_whole(), PICTURE, spec)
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


@pytest.mark.slow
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
