"""The engine alone, with no server: each family in each plan, at several batch sizes."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial

from benchmarks.gpu_check.results import DEVICE, IMAGES, IS_REHEARSAL, MODELS, record
from benchmarks.timing import median_milliseconds
from roiserve.core.images import DecodedImage
from roiserve.engines.engine import Engine
from roiserve.engines.hardware import choose_device, release_memory
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode_file
from roiserve.store.folder import Model, load_model
from roiserve_ops.serving.build import use_tuned_kernels

_BATCH_SIZES = (2, 1) if IS_REHEARSAL else (32, 16, 4, 1)
_ROUNDS = 1 if IS_REHEARSAL else 5


def candidates(model: Model) -> Iterator[Plan]:
    """From the fastest down to the plain model, taking away one path at a time."""
    if IS_REHEARSAL:
        yield Plan(batch_size=_BATCH_SIZES[0])
    elif model.spec.native_size:
        yield from (Plan(tuned_kernels=True), Plan())
    else:
        plan = Plan("torch", "fp16", _BATCH_SIZES[0], graphs=True, tuned_kernels=True, fusion=True)
        yield plan
        yield (plan := replace(plan, fusion=False))
        yield (plan := replace(plan, tuned_kernels=False))
        yield replace(plan, graphs=False)


def build(model: Model, plan: Plan) -> Engine:
    release_memory()
    use_tuned_kernels(plan.tuned_kernels)
    if IS_REHEARSAL:
        return CpuEngine(deepcopy(model), plan)
    return CudaEngine(deepcopy(model), choose_device(DEVICE), plan)


def prepared_batch(engine: Engine, size: int) -> list[DecodedImage]:
    images = [decode_file(IMAGES / "0.jpg", engine.sizing) for _ in range(size)]
    engine.prepare(images)
    return images


def time_plan(model: Model, plan: Plan) -> None:
    engine = build(model, plan)
    for size in (allowed for allowed in _BATCH_SIZES if allowed <= plan.batch_size):
        run = partial(engine.run, prepared_batch(engine, size))
        (milliseconds,) = median_milliseconds([run], engine.device, _ROUNDS)
        stages = {name: round(1000 * time, 3) for name, time in run().stage_seconds.items()}
        record("Engines", model=model.name, plan=str(plan), batch=size, ms=milliseconds, **stages)


def main() -> None:
    for name in ("rfcn", "fpn", "yolo", "dpm"):
        model = load_model(str(MODELS / name))
        for plan in candidates(model):
            time_plan(model, plan)


if __name__ == "__main__":
    main()
