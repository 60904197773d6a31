import subprocess
import sys
from dataclasses import replace
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map
from torchvision.ops import box_iou

import roiserve
import roiserve_ops
from roiserve.engines.cuda_graphs import Recording
from roiserve.engines.hardware import cap_memory, choose_device, release_memory
from roiserve.engines.pytorch import CudaOptions, torch_engine
from roiserve.engines.self_check import check_kernels
from roiserve.errors import DeviceMemoryError, ModelError
from roiserve.images.decoding import decode
from roiserve.models.batch import Batching
from roiserve.models.folder import load_model
from tests.server import seeded, sources
from tests.server.running import assert_same_detections
from tests.server.seeded import encode, photo

pytestmark = pytest.mark.usefixtures("seeded_hub")
gpu = pytest.mark.gpu


@pytest.fixture
def images(spec):
    sizes = [(128, 96), (400, 270), (200, 140)]
    return [
        decode(encode(photo(*size, seed)), spec.preprocessing.sizing)
        for seed, size in enumerate(sizes)
    ]


@pytest.fixture
def engine(model_folder):
    return lambda *settings: torch_engine(load_model(str(model_folder)), *settings)


def test_the_engine_gives_the_plain_models_answer_in_original_pixels(engine, model_folder, images):
    model, image = load_model(str(model_folder)), images[1]
    with torch.no_grad():
        plain = model.detector(Batching(model.spec.preprocessing)([image]))
    (found,) = engine("cpu", "fp32").run([image]).found
    assert len(found) == plain.counts > 10
    expected = plain.boxes[0, : len(found)] * torch.tensor([400 / 128, 270 / 86] * 2)
    torch.testing.assert_close(
        torch.tensor([one.box for one in found]), expected, atol=0.02, rtol=0
    )


def test_a_batch_that_is_run_in_pieces_keeps_its_order(engine, images, monkeypatch):
    on_cpu = engine("cpu", "fp32")
    alone = [on_cpu.run([image]).found[0] for image in images]
    monkeypatch.setattr("roiserve.engines.pytorch._PIXELS_A_THREAD", 1)
    assert on_cpu.run(images).found == alone


@gpu
def test_cuda_gives_the_cpus_answers_in_float32(engine, images):
    on_gpu = engine("cuda", "fp32")
    for actual, expected in zip(
        on_gpu.run(images).found, engine("cpu", "fp32").run(images).found, strict=True
    ):
        assert_same_detections(actual, expected, score=1e-3, pixels=0.1)


@pytest.mark.parametrize(
    "settings", [("cpu", "bf16"), pytest.param(("cuda", "fp16"), marks=gpu)], ids="-".join
)
def test_half_precision_finds_most_of_the_same_boxes(engine, images, settings):
    """Seeded weights have many near ties, so not all."""
    answers = zip(
        engine("cpu", "fp32").run(images).found, engine(*settings).run(images).found, strict=True
    )
    for exact, rounded in answers:
        overlaps = box_iou(
            *(torch.tensor([one.box for one in found]) for found in (exact, rounded))
        )
        assert (overlaps.amax(1) > 0.9).float().mean() > 0.5


@pytest.mark.parametrize(
    "settings",
    [("cpu", "bf16"), *(pytest.param(("cuda", kind), marks=gpu) for kind in ("fp32", "fp16"))],
    ids="-".join,
)
def test_an_imported_model_on_other_hardware(tmp_path, settings):
    source = sources.torchvision_model("fasterrcnn_mobilenet_v3_large_fpn", **sources.SMALL)
    roiserve.import_torchvision(source, tmp_path)
    engines = [torch_engine(load_model(str(tmp_path)), *one) for one in (("cpu", "fp32"), settings)]
    exact, other = (sources.answers_of(one, sources.photo(113, 150))[0] for one in engines)
    if settings[1] == "fp32":
        sources.assert_agree(other, exact, engines[0].spec)
    overlaps = box_iou(*(torch.tensor([one.box for one in found]) for found in (exact[:20], other)))
    assert (overlaps.amax(1) > 0.7).float().mean() > 0.5


@gpu
@pytest.mark.parametrize("recorded", [False, True])
def test_nothing_waits_for_the_gpu_before_the_result(engine, images, recorded):
    on_gpu = engine("cuda", "auto", CudaOptions(recorded, fusion=recorded))
    on_gpu.prepare(images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        finish = on_gpu.start(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(finish().found)


@gpu
@pytest.mark.parametrize("fusion", [False, True])
def test_overlapping_replays_give_the_plain_answers(engine, spec, fusion):
    plain, random = engine("cuda", "fp32"), Random(0)
    recorded = engine("cuda", "fp32", CudaOptions(graphs=True, fusion=fusion))
    for blanks in recorded.warm_up_batches(6):
        recorded.prepare(blanks)
    batches = []
    for _ in range(40):
        size = random.choice([(128, 96), (96, 128), (640, 360), (90, 90)])
        files = [encode(photo(*size, random.randrange(99))) for _ in range(random.randint(1, 6))]
        masks = [random.choice([None, None, np.array([True, False, True])]) for _ in files]
        decoded = (decode(data, spec.preprocessing.sizing) for data in files)
        batches.append([replace(a, wanted=b) for a, b in zip(decoded, masks, strict=True)])
    with patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as replay:
        under_way = [recorded.start(batch) for batch in batches]
    assert 20 < replay.call_count < 40
    for batch, finish in zip(batches, under_way, strict=True):
        for image, found in zip(batch, finish().found, strict=True):
            sources.assert_agree(found, plain.run([image]).found[0], spec, at_least=5)


@gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_batch_over_the_memory_cap_is_told_apart_and_a_smaller_one_runs(engine, images, graphs):
    on_gpu = engine("cuda", "fp32", CudaOptions(graphs))
    on_gpu.prepare(images[:1])
    expected = on_gpu.run(images[:1]).found[0]
    release_memory()
    cap_memory([on_gpu.device], (torch.cuda.memory_reserved() >> 20) + 200)
    try:
        with pytest.raises(DeviceMemoryError):
            on_gpu.run(images[:1] * 512)
        assert_same_detections(
            on_gpu.run(images[:1] * 2).found[1], expected, score=1e-3, pixels=0.1
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@gpu
def test_a_fatal_cuda_error_is_told_apart(model_folder):
    script = f"""if True:
        import torch
        from roiserve.engines.choice import open_engine
        engine = open_engine({str(model_folder)!r}, "torch", "cuda", "auto")
        torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")]
        engine.run(next(engine.warm_up_batches(1)))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceFailure: cuda:0 has failed" in result.stderr


def test_a_class_filter_applies_before_the_cap_and_to_its_own_image(spec, tmp_path, images):
    capped = spec.model_copy(
        update={"thresholds": spec.thresholds.model_copy(update={"max_boxes": 5})}
    )
    engine = torch_engine(load_model(str(seeded.write_model(tmp_path, capped))), precision="fp32")
    (every,) = engine.run(images[:1]).found
    rare = min(spec.labels, key=[one.label for one in every].count)
    filtered = replace(images[0], wanted=np.array([name == rare for name in spec.labels]))
    only, unfiltered = engine.run([filtered, images[0]]).found
    assert [one.label for one in only] == [rare] * 5
    assert_same_detections(unfiltered, every, score=1e-3, pixels=0.1)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("rfcn", name) for name in ("ps_roi_align", "deform_ps_roi_pool", "propose")),
        *(("faster-rcnn", name) for name in ("roi_align", "pyramid_roi_align", "select_boxes")),
        *(("dpm", name) for name in ("shrink", "hog", "place_parts", "select_boxes")),
        ("yolov3", "select_from_grids"),
    ],
)
def test_the_self_check_refuses_a_kernel_that_disagrees(monkeypatch, family, name):
    check_kernels(torch.device("cpu"), family)
    real, signs = getattr(roiserve_ops, name), iter([1, -1])

    def faulty(first, *others, **settings):
        sign = next(signs)
        return real(tree_map(lambda tensor: tensor * sign, first), *others, **settings)

    monkeypatch.setattr(roiserve_ops, name, faulty)
    with pytest.raises(ModelError, match=f"refusing to run on cpu: its {name} kernel"):
        check_kernels(torch.device("cpu"), family)


def test_impossible_hardware_is_an_error(engine):
    with pytest.raises(ModelError, match="cannot use cuda:99"):
        choose_device("cuda:99")
    with pytest.raises(ModelError, match="must be auto, cpu, cuda or cuda:N"):
        choose_device("gpu")
    with pytest.raises(ModelError, match="fp16 needs a CUDA device"):
        engine("cpu", "fp16")


def test_a_gpu_is_not_used_without_cuda_kernels(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("roiserve_ops._native.kernels.HAS_CUDA", False)
    assert choose_device("auto").type == "cpu"
    assert "built without CUDA" in caplog.text
    with pytest.raises(ModelError, match="built without CUDA"):
        choose_device("cuda")
