"""The real CUDA engine, allocator and graphs, over the mock. It shows no values, only the calls.

Any broken rule of CUDA fails the test in which it happens.
"""

import platform
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from random import Random
from unittest.mock import patch

import pytest
import torch

from roiserve.core.errors import DeviceMemoryError
from roiserve.core.images import RowLimit, Size
from roiserve.engines.engine import BatchResult, blank_batch
from roiserve.engines.factory import open_engine
from roiserve.engines.hardware import release_memory, set_gpu_memory_limit
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode
from roiserve.store.folder import load_model
from roiserve_client import Client
from testing import exports, seeded
from testing.mock_cuda.counters import counting, snapshot, violations_in
from testing.mock_cuda.plugin import environment_or_skip
from testing.mock_cuda.pretending import OBJECTS_PER_IMAGE
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, running_server, wait_until

pytestmark = pytest.mark.usefixtures("seeded_hub")
over_mock = pytest.mark.mock_cuda(gpus=2)
GPU = torch.device("cuda", 1)  # so that a stray use of the default one shows
PLAIN = Plan(batch_size=4)
FASTEST = Plan("torch", "fp16", 4, graphs=True, tuned_kernels=True, fusion=True)
KINDS = ["rfcn", "deformable-rfcn", "faster-rcnn", "light-masks", "fpn", "whole", "yolo"]


@pytest.fixture
def make_engine(folder_of):
    def make_engine(kind, plan=FASTEST, warm=True):
        engine = CudaEngine(load_model(str(folder_of(kind))), GPU, plan)
        for batch in engine.warm_up_batches() if warm else ():
            engine.prepare(batch)
        return engine

    yield make_engine
    torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    release_memory()
    assert 0 not in snapshot().contexts


def make_images(engine, count, size=(200, 150)):
    return [decode(encode(photo(*size, seed), "JPEG"), engine.sizing) for seed in range(count)]


def run_as_the_scheduler_does(engine, images):
    """Returns the result, and how often the launching thread waited."""
    with ThreadPoolExecutor(1) as collector, counting() as counts:
        step = collector.submit(engine.start(images)).result()
        while not isinstance(step, BatchResult):
            step = collector.submit(step()).result()
    return step, counts


@pytest.mark.slow
@over_mock
@pytest.mark.parametrize(
    ("kind", "plan"),
    [*product(KINDS, [replace(FASTEST, jpeg=True)]), *product(["rfcn", "whole", "yolo"], [PLAIN])],
    ids=str,
)
def test_once_ready_a_batch_plans_nothing_and_never_makes_the_launcher_wait(
    make_engine, kind, plan
):
    engine = make_engine(kind, plan)
    result, counts = run_as_the_scheduler_does(engine, make_images(engine, 3))
    assert [len(found) for found in result.instances] == [OBJECTS_PER_IMAGE] * 3
    assert {"resize", "backbone", *dict(engine.extra_outputs)} <= result.stage_seconds.keys()
    assert (counts.cudnn_plans, counts.captures, counts.thread_synchronisations) == (0, 0, 0)
    assert bool(counts.replays) == plan.graphs
    assert engine.plan == plan
    assert sum(count for name, count in counts.kernels.items() if "resize" in name) == 1


@over_mock
def test_a_part_model_runs_at_any_size_with_no_graph(make_engine):
    engine = make_engine("dpm", Plan(tuned_kernels=True))
    _, counts = run_as_the_scheduler_does(engine, make_images(engine, 1, (333, 222)))
    assert counts.launches
    assert not counts.replays
    assert engine.next_batch_to_prepare(is_idle=True) is None


@pytest.mark.slow
@pytest.mark.mock_cuda(gpus=1, real_memory=True)  # the provider reads a constant divisor back
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs onnxruntime-gpu")
def test_the_onnx_runtime_engine_runs_over_the_same_mock(folder_of, monkeypatch):
    exports.export_in_this_process(monkeypatch)
    engine = open_engine(str(folder_of("yolo")), "cuda", PlanOptions(engine="onnxruntime"))
    with counting() as counts:
        assert len(engine.run(make_images(engine, 2)).instances) == 2
    assert counts.convolution_flops
    assert any("roiserve" in name and "resize" not in name for name in counts.kernels)


@pytest.mark.slow
@over_mock
@pytest.mark.parametrize("kind", ["rfcn", "fpn"])
def test_the_budget_of_launches_and_copies_outside_the_graphs(make_engine, kind):
    engine = make_engine(kind, replace(FASTEST, batch_size=16), warm=False)
    engine.prepare(images := make_images(engine, 16))
    _, counts = run_as_the_scheduler_does(engine, images)
    assert counts.launches + counts.copies <= 8


@over_mock
def test_instance_heads_run_only_for_the_rows_that_are_returned(make_engine):
    engine = make_engine("whole")

    def flops(*limits):
        images = zip(make_images(engine, 4), limits, strict=True)
        with counting() as counts:
            engine.run([replace(image, row_limit=limit) for image, limit in images])
        return counts.flops

    none, all_five, two = RowLimit(max_rows=0), RowLimit(), RowLimit(max_rows=2)
    for_boxes = flops(*[none] * 4)
    for_eight_rows = flops(*[two] * 4) - for_boxes
    assert for_eight_rows > 0
    assert flops(*[RowLimit(min_score=0.95)] * 4) == for_boxes
    assert flops(all_five, none, none, two) == for_boxes + for_eight_rows
    assert flops(*[all_five] * 4) == for_boxes + 3 * for_eight_rows


@pytest.mark.slow
@over_mock
def test_a_new_canvas_is_prepared_between_batches_in_the_same_memory(make_engine):
    engine = make_engine("fpn")
    panorama = make_images(engine, 4, (400, 60))
    with counting() as first:
        engine.run(panorama)
    with counting() as preparing:
        engine.prepare(engine.next_batch_to_prepare(is_idle=False))
    with counting() as second:
        engine.run(panorama)
    assert (first.captures, first.replays) == (0, 0)
    assert preparing.captures == second.replays > 0
    assert second.cudnn_plans == 0
    assert first.device_bytes[1] + preparing.device_bytes[1] <= 2 << 20


@pytest.mark.slow
@over_mock
def test_short_memory_lowers_the_batch_size_and_keeps_the_graphs(make_engine, caplog):
    plan = replace(FASTEST, batch_size=128)
    engine = make_engine("whole", plan, warm=False)
    with_weights = torch.cuda.memory_reserved(GPU)
    engine.prepare(next(engine.warm_up_batches()))
    needed = torch.cuda.memory_reserved(GPU) - with_weights
    del engine
    release_memory()

    set_gpu_memory_limit([GPU], (with_weights + needed // 2) >> 20)
    engine = make_engine("whole", plan)
    assert 16 <= engine.plan.batch_size <= 64
    assert f"runs batches of up to {engine.plan.batch_size}" in caplog.text
    _, counts = run_as_the_scheduler_does(engine, make_images(engine, 1) * engine.plan.batch_size)
    assert counts.replays
    assert counts.cudnn_plans == 0

    with pytest.raises(DeviceMemoryError):  # which the scheduler answers by running halves
        engine.run(make_images(engine, 1) * 512)
    assert run_as_the_scheduler_does(engine, make_images(engine, 1))[1].replays


@over_mock
def test_a_shortage_while_serving_keeps_the_batch_size_and_the_graphs(make_engine):
    engine = make_engine("yolo")
    with (
        patch.object(
            engine._box_pass, "capture", side_effect=torch.OutOfMemoryError("out of memory")
        ),
        pytest.raises(DeviceMemoryError),
    ):
        engine.prepare(engine.next_batch_to_prepare(is_idle=True))
    assert engine.plan == FASTEST
    assert run_as_the_scheduler_does(engine, make_images(engine, 1))[1].replays


@over_mock
def test_a_model_that_cannot_run_one_image_is_refused(make_engine):
    engine = make_engine("whole", warm=False)
    release_memory()
    set_gpu_memory_limit([GPU], torch.cuda.memory_reserved(GPU) >> 20)
    with pytest.raises(DeviceMemoryError):  # noqa: PT012
        for batch in engine.warm_up_batches():
            engine.prepare(batch)
    assert engine.plan.batch_size == 1


@pytest.mark.slow
@over_mock
def test_freeing_some_of_many_engines_harms_no_other_and_leaves_nothing(make_engine):
    before = snapshot()
    engines = [make_engine("whole", warm=False) for _ in range(18)]
    for engine in engines:
        engine.prepare(make_images(engine, 1))
    while engines:
        del engines[::2]
        engine = None
        release_memory()
        for engine in engines:
            assert run_as_the_scheduler_does(engine, make_images(engine, 1))[1].replays
    after = snapshot()
    assert after.graphs == before.graphs
    assert after.device_bytes[1] <= before.device_bytes[1] + (2 << 20)


@pytest.mark.slow
@over_mock
def test_threads_that_share_a_gpu_can_capture_run_and_release_at_once(make_engine):
    def keep_busy(engine):
        for side in (32, 64, 96, 128):
            batch = [replace(one, row_limit=RowLimit()) for one in blank_batch(2, Size(96, side))]
            wait = engine.start(batch)
            engine.prepare(batch)
            assert len(wait()()().instances) == 2
            release_memory()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(keep_busy, [make_engine("whole", warm=False) for _ in range(3)]))


@pytest.mark.slow
def test_a_whole_server_with_front_ends_and_two_gpus_reloads_under_load(spec, tmp_path):
    folder = seeded.write_small(tmp_path / "it", "whole", spec.backbone)
    flags = ["--device=cuda:0,cuda:1", "--front-ends=2", "--max-batch-size=4"]
    files = [encode(photo(*size), "JPEG") for size in ((200, 150), (150, 200), (400, 60))]
    versions, done = set(), threading.Event()

    def call(seed):
        random = Random(seed)
        while not done.is_set():
            boxes_only = random.random() < 0.3
            result = client.detect(random.choice(files), boxes_only=boxes_only)
            has_masks = [one.mask is not None for one in result.detections]
            assert has_masks == [not boxes_only] * OBJECTS_PER_IMAGE
            versions.add(result.model_version)

    def has_versions(count):
        for caller in callers:
            assert not caller.done(), caller.exception()
        return len(versions) == count

    with (
        (tmp_path / "log").open("w") as log,
        running_server(folder, *flags, log=log, **environment_or_skip(gpus=2)) as server,
        Client(server.address, timeout=PATIENCE, retry_for=0) as client,
        ThreadPoolExecutor(6) as threads,
    ):
        callers = [threads.submit(call, seed) for seed in range(6)]
        try:
            wait_until(lambda: has_versions(1))
            spec_file = folder / "model.json"
            spec_file.write_text(spec_file.read_text().replace('"blue"', '"azure"'))
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: has_versions(2))
        finally:
            done.set()
        for caller in callers:
            caller.result()
        for device in ("cuda:0", "cuda:1"):
            assert server.metric("roiserve_engine_busy_seconds_total", device=device)
        assert server.metric("roiserve_split_batches_total") == 0
    text = (tmp_path / "log").read_text()
    assert violations_in(text) == []
    assert "warning" not in text
    assert text.count("in PyTorch in fp16, with CUDA graphs, tuned kernels, fusion\n") == 4
