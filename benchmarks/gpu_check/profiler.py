"""Where a batch's time goes, by `torch.profiler`, in the fastest plan without graphs.

With --once, it only runs a batch of each family, for Nsight Compute to watch.
"""

import sys
from dataclasses import replace
from operator import attrgetter

from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.engines import build, candidates, prepared_batch
from benchmarks.gpu_check.results import IS_REHEARSAL, MODELS, out_folder, record
from roiserve.engines.engine import Engine
from roiserve.store.folder import load_model

_BATCH_SIZE, _BATCHES = (1, 1) if IS_REHEARSAL else (16, 5)
_KERNELS_TO_RECORD = 5
_ACTIVITY = ProfilerActivity.CPU if IS_REHEARSAL else ProfilerActivity.CUDA
_OWN_TIME = "self_cpu_time_total" if IS_REHEARSAL else "self_device_time_total"


def _eager_engine(name: str) -> Engine:
    model = load_model(str(MODELS / name))
    return build(model, replace(next(candidates(model)), graphs=False))


def _profile(engine: Engine) -> str:
    images = prepared_batch(engine, _BATCH_SIZE)
    with profile(activities=[_ACTIVITY]) as profiler:
        for _ in range(_BATCHES):
            engine.run(images)
    kernels, own_time = profiler.key_averages(), attrgetter(_OWN_TIME)
    for kernel in sorted(kernels, key=own_time, reverse=True)[:_KERNELS_TO_RECORD]:
        milliseconds = own_time(kernel) / 1000 / _BATCHES
        record("Profile", model=engine.name, kernel=kernel.key[:70], ms_per_batch=milliseconds)
    table = kernels.table(_OWN_TIME, row_limit=50, max_name_column_width=120)
    return f"{engine.name}, {_BATCHES} batches of {_BATCH_SIZE}, in {engine.plan}\n{table}\n"


def main() -> None:
    if "--once" in sys.argv:
        for engine in map(_eager_engine, ("rfcn", "fpn", "yolo", "dpm")):
            prepared_batch(engine, min(_BATCH_SIZE, engine.plan.batch_size))
        return
    with (out_folder() / "profile.txt").open("w", buffering=1) as file:
        for name in ("rfcn", "fpn"):
            file.write(_profile(_eager_engine(name)))


if __name__ == "__main__":
    main()
