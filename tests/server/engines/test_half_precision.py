"""fp16 and bf16 against float32: labels, scores and boxes, alone and in a batch."""

from typing import NamedTuple

import pytest
import torch
from torchvision.ops import box_iou

from roiserve.core.instances import Detection
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode, decode_file
from roiserve.store.folder import load_model
from roiserve.training.datasets import read_dataset
from testing import cuda_on_cpu, source_models
from testing.rounding_engine import RoundingEngine
from testing.seeded import encode, photo
from testing.server_process import roiserve_here

FP16 = Plan("torch", "fp16", 4, graphs=True, tuned_kernels=True, fusion=True)
BF16 = Plan("torch", "bf16", 4)


class Bounds(NamedTuple):
    score: float
    iou: float
    share: float
    """Of the best boxes, that must have a match. Seeded weights give NMS many near ties."""


SEEDED = {"fp16": Bounds(0.01, 0.95, 0.9), "bf16": Bounds(0.05, 0.8, 0.75)}
TRAINED = {"fp16": Bounds(0.01, 0.98, 1.0), "bf16": Bounds(0.05, 0.9, 0.8)}


def has_match(one, others, bounds):
    return any(
        other.label == one.label
        and abs(other.score - one.score) <= bounds.score
        and box_iou(torch.tensor([one.box]), torch.tensor([other.box])) >= bounds.iou
        for other in others
    )


def assert_matches(actual, expected, bounds, min_score):
    for answers, others in ((actual, expected), (expected, actual)):
        matches = [
            has_match(one, their_boxes, bounds)
            for boxes, their_boxes in zip(answers, others, strict=True)
            for one in boxes[:20]
            if one.score >= min_score
        ]
        assert len(matches) >= len(answers)
        assert sum(matches) >= bounds.share * len(matches)


def assert_near_float32(engine, folder, images, bounds, min_score=0):
    expected = CpuEngine(load_model(str(folder)), Plan()).run(images).instances
    if engine.plan.graphs:
        engine.prepare(images)
    alone = [engine.run([image]).instances[0] for image in images]
    together = engine.run(images).instances
    for pair in ((alone, expected), (together, expected), (together, alone)):
        assert_matches(*pair, bounds[engine.plan.precision], min_score)


def seeded_images(engine):
    return [decode(encode(photo(200, 150, seed)), engine.sizing) for seed in range(3)]


def voc_images(shared, engine):
    images = (
        decode_file(one.path, engine.sizing) for one in read_dataset(shared / "voc").test[:12]
    )
    return [image for image in images if image.canvas == (448, 576)][:3]


@pytest.fixture(autouse=True)
def _whole_batches(monkeypatch):
    monkeypatch.setattr("roiserve.engines.pytorch.cpu._PIXELS_PER_THREAD", 10**7)


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_hub")
@cuda_on_cpu.cases("kind", ["rfcn", "fpn", "yolo"], gpu_only=["faster-rcnn"])
def test_fp16_on_seeded_models(gpu, folder_of, kind):
    engine = CudaEngine(load_model(str(folder_of(kind))), gpu, FP16)
    assert_near_float32(engine, folder_of(kind), seeded_images(engine), SEEDED)


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_hub")
@pytest.mark.parametrize("kind", ["rfcn", "fpn", "yolo"])
def test_bf16_on_seeded_models(folder_of, kind):
    engine = CpuEngine(load_model(str(folder_of(kind))), BF16)
    assert_near_float32(engine, folder_of(kind), seeded_images(engine), SEEDED)


@pytest.mark.hub
def test_fp16_on_real_images(shared, gpu):
    engine = CudaEngine(load_model("rfcn-voc"), gpu, FP16)
    assert_near_float32(engine, "rfcn-voc", voc_images(shared, engine), TRAINED, min_score=0.3)


@pytest.mark.hub
def test_bf16_on_real_images(shared):
    engine = CpuEngine(load_model("rfcn-voc"), BF16)
    assert_near_float32(engine, "rfcn-voc", voc_images(shared, engine), TRAINED, min_score=0.3)


@pytest.mark.hub
def test_an_import_with_a_std_of_1_stays_far_from_overflow(tmp_path):
    source_models.save_as_detectron2(
        source_models.recorded("detectron2_r50")[0], tmp_path / "model.pkl"
    )
    roiserve_here(
        "import", tmp_path / "model.pkl", "--out", tmp_path / "it", *source_models.SMALL_FLAGS
    )
    engine = RoundingEngine(load_model(str(tmp_path / "it")))
    assert engine.spec.preprocessing.std == (1, 1, 1)
    bounds = {"fp32": SEEDED["fp16"]}  # the engine's plan is float32, and its hooks do the rounding
    assert_near_float32(engine, tmp_path / "it", seeded_images(engine), bounds)
    assert 100 < engine.largest_activation < torch.finfo(torch.float16).max / 16


def test_the_comparison_sees_labels_scores_and_boxes():
    cat = Detection("cat", 0.9, (0, 0, 100, 100))
    assert has_match(cat, [cat], SEEDED["bf16"])
    for change in ({"label": "dog"}, {"score": 0.8}, {"box": (0, 0, 100, 70)}):
        assert not has_match(cat, [cat._replace(**change)], SEEDED["bf16"])
