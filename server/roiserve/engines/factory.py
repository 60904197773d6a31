"""From a model's folder to an engine: choose the plan, autotune it, and build it."""

import logging
from dataclasses import replace
from functools import cache

from roiserve.convert.importers.pretrained import resolve_pretrained
from roiserve.engines.autotune.cuda import autotune_on_cuda, require_tuned_kernels
from roiserve.engines.builder import build_engine
from roiserve.engines.engine import Engine
from roiserve.engines.hardware import choose_device
from roiserve.engines.memory_estimate import require_memory
from roiserve.engines.plan import PlanOptions
from roiserve.engines.planner import choose_plan
from roiserve.store.folder import open_folder

_log = logging.getLogger(__name__)
_AUTO = PlanOptions()


def open_engine(
    model: str, device: str = "auto", options: PlanOptions = _AUTO, name: str = ""
) -> Engine:
    """Loads a folder, or a built-in or published model, with the best plan for the device."""
    torch_device = choose_device(device)
    folder = replace(open_folder(resolve_pretrained(model)), alias=name)
    load = cache(folder.load)
    plan = choose_plan(folder, load, torch_device, options)
    require_memory(folder, torch_device, plan)
    if torch_device.type == "cuda" and plan.engine == "torch":
        plan = autotune_on_cuda(folder, load().digest, torch_device, plan, options)
    engine = build_engine(folder, load, torch_device, plan)
    if torch_device.type == "cuda" and plan.engine == "onnxruntime":
        require_tuned_kernels(torch_device, folder.spec.family)
    _log.info("%s runs on %s in %s", engine.name, torch_device, engine.plan)
    return engine
