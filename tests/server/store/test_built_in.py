"""The shipped models, on the real backbone, behind the real command."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from statistics import mean, mode

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.store.folder import open_folder
from roiserve.training.datasets import read_dataset
from roiserve.training.voc_eval import average_precisions
from roiserve_client import Client
from testing.seeded import encode, photo
from testing.server_process import assert_same_detections, running_server

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def voc_server():
    with running_server() as server:
        yield server


def test_it_is_the_default_and_sees_nothing_in_a_blank_image(voc_server):
    with Client(voc_server.address) as client:
        (model,) = client.list_models()
        assert (model.name, len(model.labels)) == ("rfcn-voc", 20)
        assert client.detect(photo(1, 1).resize((640, 480))).detections == []


def test_many_voc_images_at_once(shared, voc_server):
    images = read_dataset(shared / "voc").test[:60]

    def counts():
        stages = ("decode", "queue", "infer", "reply")
        return [
            voc_server.metric("roiserve_batch_size_count", model="rfcn-voc"),
            voc_server.metric("roiserve_batch_size_sum", model="rfcn-voc"),
            voc_server.metric("roiserve_request_duration_seconds_count", model="rfcn-voc"),
            *(voc_server.metric("roiserve_stage_duration_seconds_count", stage=s) for s in stages),
        ]

    before = counts()
    with (
        Client(voc_server.address, timeout=math.inf) as client,  # the last waits for all the others
        ThreadPoolExecutor(len(images)) as callers,
    ):
        results = list(callers.map(lambda one: client.detect(one.path, min_score=0.01), images))
        batches, *counted = (now - then for now, then in zip(counts(), before, strict=True))

    by_class = average_precisions(images, [result.detections for result in results])
    assert mean(by_class.values()) >= 80  # hosts pick their own precision
    assert counted == [len(images)] * 6
    assert len(images) / batches > 2


def test_faster_rcnn_finds_what_is_in_voc_images(shared):
    images, engine = (
        read_dataset(shared / "voc").test[:16],
        open_engine("faster-rcnn-voc", "auto", PlanOptions(precision="fp32")),
    )
    answers = (
        engine.run([one.decode(engine.spec.preprocessing.sizing)]).instances[0] for one in images
    )
    assert mean(average_precisions(images, answers).values()) >= 80


def test_a_scene_saved_another_way_gives_the_same_boxes(shared, voc_server):
    scene = Image.open(read_dataset(shared / "voc").test[0].path)
    turned, exif = scene.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    files = [
        *(encode(turned, kind, exif=exif.tobytes(), quality=95) for kind in ("AVIF", "HEIF")),
        encode(scene.convert("CMYK"), "JPEG", quality=95),
        encode(scene.convert("RGBA"), "WEBP", lossless=True),
        encode(scene.resize((scene.width * 8, scene.height * 8)), "JPEG", quality=95),
    ]
    with Client(voc_server.address) as client:
        expected = client.detect(scene, min_score=0.7).detections
        results = client.detect_batch(files, min_score=0.3)
    assert expected
    for result, one in product(results, expected):
        alike = torch.tensor([found.box for found in result.detections if found.label == one.label])
        assert box_iou(torch.tensor([one.box]), alike * scene.width / result.width).max() > 0.85


@pytest.mark.parametrize("name", ["rfcn-voc", "faster-rcnn-voc"])
def test_they_are_calibrated(name):
    assert open_folder(name).load().calibration


def test_the_shipped_weights_stay_under_30_mb():
    sizes = [open_folder(name).weights.stat().st_size for name in ("rfcn-voc", "faster-rcnn-voc")]
    assert sum(sizes) < 30e6


def test_real_images_get_the_same_answers_alone_and_together(shared):
    engine = open_engine("rfcn-voc", "auto", PlanOptions(precision="fp32"))
    images = [image.decode(engine.sizing) for image in read_dataset(shared / "voc").test[:12]]
    canvas = mode(image.canvas for image in images)
    batch = [image for image in images if image.canvas == canvas][:4]
    assert len(batch) > 1
    for image, together in zip(batch, engine.run(batch).instances, strict=True):
        assert_same_detections(together, engine.run([image]).instances[0])
