"""From a model's folder to an engine: choose the plan, put it on trial, and build it."""

import logging
from dataclasses import replace
from functools import cache

from roiserve.convert.importers.pretrained import fetch_if_published
from roiserve.engines.autotune.cuda import proven_plan, require_tuned_kernels
from roiserve.engines.engine import Engine
from roiserve.engines.hardware import choose_device
from roiserve.engines.memory import require_memory_for
from roiserve.engines.plan import PlanOptions
from roiserve.engines.planner import choose_plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.store.folder import open_folder

_log = logging.getLogger(__name__)
_AUTO = PlanOptions()


def open_engine(
    model: str, device: str = "auto", options: PlanOptions = _AUTO, name: str = ""
) -> Engine:
    """Loads a folder, or a built-in or published model, with the best plan for the device."""
    where = choose_device(device)
    folder = replace(open_folder(fetch_if_published(model)), alias=name)
    load = cache(folder.load)
    plan = choose_plan(folder, load, where, options)
    require_memory_for(folder, where, plan)
    engine: Engine
    if plan.engine == "onnxruntime":
        from roiserve.engines.onnx_runtime import OnnxRuntimeEngine  # slow to import

        engine = OnnxRuntimeEngine(folder, where, plan)
        if engine.on_gpu:
            require_tuned_kernels(where, folder.spec.family)
    elif where.type == "cuda":
        plan = proven_plan(folder, load().digest, where, plan, options)
        engine = CudaEngine(load(), where, plan)
    else:
        engine = CpuEngine(load(), plan)
    _log.info("%s runs on %s in %s", engine.name, where, engine.plan)
    return engine
