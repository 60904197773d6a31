"""What the CUDA engine asks of a card, as the mock counts it. The step fails if one is too high.

The mock computes no values and takes no time. It also knows nothing of cuDNN's workspaces or of
the driver's memory for graphs, so its figures for memory are lower bounds.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torchvision.models import detection

import roiserve
from benchmarks.gpu_check.results import record
from roiserve.core.images import DecodedImage, RowLimit
from roiserve.engines.engine import BatchResult, Engine, LaunchFn, blank_batch
from roiserve.engines.hardware import release_memory
from roiserve.engines.plan import PlanOptions
from roiserve.engines.planner import choose_plan
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode
from roiserve.models.backbones.resnet import ResNet
from roiserve.spec import ModelSpec
from roiserve.store.folder import open_folder, save_model
from roiserve.training.recipe import untrained_detector
from testing.mock_cuda.counters import counting, snapshot
from testing.seeded import encode, photo

_GPU = torch.device("cuda", 0)
_BATCH_SIZE = 16


class Count(NamedTuple):
    what: str
    value: float
    at_most: float


def ready_engine(folder: Path, options: PlanOptions) -> Engine:
    """An engine as the server has it once it is ready, with every fast path."""
    release_memory()
    torch.cuda.reset_peak_memory_stats(_GPU)
    opened = open_folder(str(folder))
    engine = CudaEngine(opened.load(), _GPU, choose_plan(opened, opened.load, _GPU, options))
    for batch in engine.warm_up_batches():
        engine.prepare(batch)
    return engine


def decoded_images(engine: Engine, count: int) -> list[DecodedImage]:
    return [decode(encode(photo(640, 480, seed), "JPEG"), engine.sizing) for seed in range(count)]


def gigaflop_per_image(engine: Engine, row_limit: RowLimit) -> float:
    """The larger of the figures for the largest batch, and for one image alone."""
    figures = []
    for count in (engine.plan.batch_size, 1):
        with counting() as counts:
            engine.run(
                [replace(image, row_limit=row_limit) for image in decoded_images(engine, count)]
            )
        figures.append(counts.flops / count / 1e9)
    return float(max(figures))


def serve_every_canvas(engine: Engine) -> None:
    """Runs a full batch on each canvas, and prepares what is due, as the scheduler does."""
    for canvas in engine.sizing.all_canvases():
        batch = blank_batch(engine.plan.batch_size, canvas)
        engine.run([replace(image, row_limit=RowLimit()) for image in batch])
        while due := engine.next_batch_to_prepare(is_idle=True):
            engine.prepare(due)


def mask_counts(folder: Path) -> Iterator[Count]:
    engine = ready_engine(folder, PlanOptions())
    for what, row_limit in (("5 objects", RowLimit()), ("boxes_only", RowLimit(max_rows=0))):
        work = gigaflop_per_image(engine, row_limit)
        yield Count(f"GFLOP per image of Mask R-CNN, with {what}", work, 375)
    serve_every_canvas(engine)
    yield Count("Images by which its batch is below 16", _BATCH_SIZE - engine.plan.batch_size, 0)
    peak = torch.cuda.max_memory_reserved(_GPU) / 2**30
    yield Count("Its peak reserved GiB, over all of its canvases", peak, 5)


def keypoint_counts(folder: Path) -> Iterator[Count]:
    engine = ready_engine(folder, PlanOptions())
    work = gigaflop_per_image(engine, RowLimit())
    yield Count("GFLOP per image of Keypoint R-CNN, with 5 objects", work, 430)
    with counting() as counts:
        engine.run(decoded_images(engine, _BATCH_SIZE))
    yield Count("Its launches outside graphs on 14,500 MiB, for a batch", counts.launches, 16)


def rfcn_counts(folder: Path) -> Iterator[Count]:
    with counting() as counts:
        engine = ready_engine(folder, PlanOptions(jpeg=True))
    yield Count("cuDNN plans before rfcn-voc is ready", counts.cudnn_plans, 1000)

    jpegs = decoded_images(engine, _BATCH_SIZE)
    assert all(image.is_encoded for image in jpegs)
    waits = 0
    step: BatchResult | LaunchFn = lambda: engine.start(jpegs)  # noqa: E731
    while not isinstance(step, BatchResult):
        with counting() as counts:
            wait = step()
        waits += counts.thread_synchronisations
        step = wait()
    yield Count("Synchronisations on the launching thread with --cuda-jpeg", waits, 0)


def write_models(root: Path) -> None:
    """Full-size networks. Their weights do not matter, since the mock reads none."""
    for name in ("maskrcnn", "keypointrcnn"):
        network = getattr(detection, f"{name}_resnet50_fpn")(weights_backbone=None)
        roiserve.import_torchvision(network.eval(), root / name)
    built_in: ModelSpec = open_folder("rfcn-voc").spec
    spec = built_in.model_copy(update={"backbone": None})  # which would have to be downloaded
    save_model(root / "rfcn", spec, untrained_detector(spec, ResNet(), seed=0))  # type: ignore[arg-type]


def all_counts() -> Iterator[Count]:
    torch.cuda.init()
    with TemporaryDirectory() as folder:
        write_models(root := Path(folder))
        yield from rfcn_counts(root / "rfcn")  # first, while cuDNN has no plan
        yield from mask_counts(root / "maskrcnn")
        yield from keypoint_counts(root / "keypointrcnn")
    yield Count("Broken rules of CUDA", len(snapshot().violations), 0)


def main() -> None:
    counts = []
    for count in all_counts():
        record("Counts on the mock", count=count.what, value=count.value, at_most=count.at_most)
        counts.append(count)
    sys.exit("; ".join(count.what for count in counts if count.value > count.at_most) or None)


if __name__ == "__main__":
    main()
