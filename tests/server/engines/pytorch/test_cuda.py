"""The CUDA engine's answers against the plain model's. Without a GPU, `cuda_on_cpu` stands in."""

import subprocess
import sys
from dataclasses import replace
from itertools import product
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from roiserve.core.errors import DeviceMemoryError, ModelError, PrecisionOverflowError
from roiserve.core.images import RowLimit
from roiserve.engines.autotune.self_check import check_fusion
from roiserve.engines.hardware import release_memory, set_gpu_memory_limit
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode
from roiserve.models.layers.conv import Conv
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import optimize_for_cuda
from roiserve.optimize.fusion import CudnnConv, EpilogueConv
from roiserve.store.folder import load_model
from testing import cuda_on_cpu, source_models
from testing.seeded import encode, photo
from testing.server_process import assert_same_detections

pytestmark = pytest.mark.usefixtures("seeded_hub")
FASTEST = Plan(batch_size=6, graphs=True, tuned_kernels=True, fusion=True)
CUDA = torch.device("cuda", 0)


@pytest.fixture
def model(folder_of):
    return lambda kind="rfcn": load_model(str(folder_of(kind)))


def make_images(engine, count, size=(200, 150)):
    return [decode(encode(photo(*size, seed)), engine.sizing) for seed in range(count)]


@torch.no_grad()
def assert_plain_answers(model, images, answers):
    for image, found in zip(images, answers, strict=True):
        detections = model.detector(Collator(model.spec.preprocessing)([image]))
        (expected,) = detections.instances([image], model.spec.labels)
        source_models.assert_agree(found, expected, model.spec, at_least=3)


@pytest.mark.slow
@cuda_on_cpu.cases(
    "kind, plan",
    [
        *product(["deformable-rfcn", "faster-rcnn", "rfcn", "fpn", "yolo"], ["fastest"]),
        *product(["rfcn", "yolo"], ["plain"]),
    ],
    gpu_only=product(["deformable-rfcn", "faster-rcnn", "fpn"], ["plain"]),
)
def test_every_family_gives_the_plain_models_answers(gpu, model, kind, plan):
    engine = CudaEngine(model(kind), gpu, FASTEST if plan == "fastest" else Plan(batch_size=6))
    images = make_images(engine, 2)
    engine.prepare(images[::-1])
    result = engine.run(images)
    assert_plain_answers(model(kind), images, result.instances)
    assert {"resize", "backbone", "suppression"} <= result.stage_seconds.keys()


def test_a_part_model_is_neither_padded_nor_captured(gpu, model):
    engine = CudaEngine(model("dpm"), gpu, Plan(batch_size=6, tuned_kernels=True))
    images = make_images(engine, 1)
    assert_plain_answers(model("dpm"), images, engine.run(images).instances)
    assert {len(batch) for batch in engine.warm_up_batches()} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("tuned_kernels", [False, True])
def test_overlapping_replays_of_mixed_batches_give_the_plain_answers(gpu, model, tuned_kernels):
    engine = CudaEngine(model("yolo"), gpu, replace(FASTEST, tuned_kernels=tuned_kernels))
    for blanks in engine.warm_up_batches():
        engine.prepare(blanks)
    random, batches = Random(0), []
    for _ in range(20):
        sizes = [(random.randint(50, 300), 100) for _ in range(random.randint(1, 6))]
        images = [decode(encode(photo(*size, size[0])), engine.sizing) for size in sizes]
        masks = random.choices([None, None, np.array([True, False])], k=len(images))
        batches.append([replace(a, class_mask=b) for a, b in zip(images, masks, strict=True)])
    under_way = [engine.start(batch) for batch in batches]
    plain = model("yolo")
    for batch, finish in zip(batches, under_way, strict=True):
        assert_plain_answers(plain, batch, finish().instances)


@pytest.mark.slow
def test_a_canvas_without_a_graph_runs_eagerly(gpu, model):
    engine = CudaEngine(model(), gpu, FASTEST)
    engine.prepare(make_images(engine, 1))
    upright = make_images(engine, 1, (150, 200))
    assert_plain_answers(model(), upright, engine.run(upright).instances)


def limit_rows(images, *max_rows):
    limits = [RowLimit(max_rows=rows) for rows in max_rows]
    return [replace(image, row_limit=one) for image, one in zip(images, limits, strict=True)]


@pytest.mark.slow
def test_instance_heads_keep_their_own_batch_when_the_next_has_run(gpu, model):
    engine = CudaEngine(model("whole"), gpu, FASTEST)
    images = make_images(engine, 6)
    engine.prepare(images[:3])
    batches = [limit_rows(images[:3], 20, 0, 7), limit_rows(images[3:], 1, 20, 20)]
    one_at_a_time = [engine.run(batch).instances for batch in batches]

    box_waits = [engine.start(batch) for batch in batches]
    head_waits = [wait()() for wait in box_waits]
    for wait, batch, expected in zip(head_waits, batches, one_at_a_time, strict=True):
        for image, found, alone in zip(batch, wait().instances, expected, strict=True):
            masks, rows = found.extras["masks"], int(image.row_limit.max_rows)
            assert masks[:rows].any(axis=(1, 2)).all()
            assert not masks[rows:].any()
            np.testing.assert_array_equal(masks, alone.extras["masks"])


@pytest.mark.slow
@cuda_on_cpu.cases(
    "kind, fusion",
    [
        ("rfcn", True),
        ("deformable-rfcn", False),
        ("faster-rcnn", True),
        *product(["whole", "yolo"], [False, True]),
    ],
    gpu_only=[("rfcn", False), ("deformable-rfcn", True), ("faster-rcnn", False)],
)
def test_an_overflow_in_any_layer_is_an_error_and_never_an_answer(gpu, model, kind, fusion):
    plan = replace(FASTEST, precision="fp16", graphs=False, fusion=fusion)
    engine = CudaEngine(model(kind), gpu, plan)
    images = make_images(engine, 1, (64, 16))
    assert len(engine.run(images).instances[0])

    def overflow(_layer, _inputs, output):
        output[:, 0] = torch.inf  # in one channel, as real overflows begin

    layers = []
    for layer in engine._detector.modules():
        if isinstance(layer, Conv | nn.Linear | nn.ConvTranspose2d | CudnnConv | EpilogueConv):
            layer.register_forward_hook(lambda layer, *_: layers.append(layer))
    engine.run(images)
    layers = list(dict.fromkeys(layers))
    for layer in Random(0).sample(layers, min(len(layers), 10)) + layers[-4:]:
        with (
            layer.register_forward_hook(overflow, prepend=True),
            pytest.raises(PrecisionOverflowError),
        ):
            engine.run(images)
    assert len(engine.run(images).instances[0])


def test_a_graph_notices_the_overflow_of_one_batch_alone(gpu, model):
    loud = model("yolo")
    first = next(one for one in loud.detector.modules() if isinstance(one, Conv))
    with torch.no_grad():
        first.weight.copy_(first.weight.abs() / first.weight.abs().max() * 60_000)
    engine = CudaEngine(loud, gpu, replace(FASTEST, precision="fp16"))
    (bright,) = make_images(engine, 1, engine.sizing.largest[::-1])
    black = replace(bright, pixels=0 * bright.pixels)
    engine.prepare([black])
    with pytest.raises(PrecisionOverflowError, match="--precision fp32"):
        engine.run([bright])
    assert len(engine.run([black]).instances) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.01)])
@pytest.mark.parametrize("activation", [{}, {"relu": True}, {"relu": True, "negative_slope": 0.1}])
@pytest.mark.parametrize("residual", ["none", "first", "last"])
@torch.no_grad()
def test_a_fused_convolution_gives_the_plain_answer(gpu, dtype, tolerance, activation, residual):
    width = 20 if residual == "none" else 24
    layers = nn.Sequential(Conv(16, width, 3, 2, residual_last=residual == "last", **activation))
    inputs = [torch.randn(2, 16, 9, 11), torch.randn(2, width, 5, 6)][: 1 + (residual != "none")]
    expected = layers[0](*inputs)
    optimize_for_cuda(layers, gpu, dtype, voting=False, fusion=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = layers[0](
            *(one.to(gpu, dtype, memory_format=torch.channels_last) for one in inputs)
        )
    assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 0.01)])
@torch.no_grad()
def test_group_normalisation_stays_channels_last_and_does_not_overflow(gpu, dtype, tolerance):
    layers, maps = nn.Sequential(nn.GroupNorm(4, 64)), 1000 * torch.randn(2, 64, 5, 7) + 500
    for parameter in layers.parameters():
        parameter.uniform_(-1, 1)
    expected = layers(maps)
    optimize_for_cuda(layers, gpu, dtype, voting=False, fusion=True)
    actual = layers(maps.to(gpu, dtype, memory_format=torch.channels_last))
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=0)


def test_fusion_leaves_yolo_and_resnet_no_separate_pass(model, monkeypatch):
    device = cuda_on_cpu.install(monkeypatch)
    trunk = model().detector.backbone.trunk
    optimize_for_cuda(trunk, device, torch.float32, voting=False, fusion=True)
    assert [conv.bias for conv in trunk.modules() if isinstance(conv, Conv)] == [None] * 4
    darknet = model("yolo").detector.backbone
    optimize_for_cuda(darknet, device, torch.float32, voting=False, fusion=True)
    unfused = [conv.out_channels for conv in darknet.modules() if isinstance(conv, Conv)]
    assert unfused == [12, 6, 12]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fusion_does_not_read_uninitialised_memory(gpu, dtype):
    check_fusion(gpu, dtype)
    with (
        patch("torch.cudnn_convolution_relu", lambda input, *_: input * torch.nan),
        pytest.raises(ModelError, match="uninitialised memory"),
    ):
        check_fusion(gpu, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_batch_over_the_memory_cap_is_told_apart_and_a_smaller_one_runs(model, graphs):
    engine = CudaEngine(model(), CUDA, replace(FASTEST, graphs=graphs))
    images = make_images(engine, 1)
    engine.prepare(images)
    expected = engine.run(images).instances[0]
    release_memory()
    set_gpu_memory_limit([CUDA], (torch.cuda.memory_reserved() >> 20) + 200)
    try:
        with pytest.raises(DeviceMemoryError):
            engine.run(images * 512)
        assert_same_detections(
            engine.run(images * 2).instances[1], expected, score=1e-3, pixels=0.1
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_a_fatal_cuda_error_is_told_apart(model_folder):
    script = f"""if True:
        import torch
        from roiserve.engines.pytorch.cuda import CudaEngine
        from roiserve.engines.plan import Plan
        from roiserve.store.folder import load_model
        engine = CudaEngine(load_model({str(model_folder)!r}), torch.device("cuda", 0), Plan())
        torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")]
        engine.run(next(engine.warm_up_batches()))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceFailure: cuda:0 has failed" in result.stderr
