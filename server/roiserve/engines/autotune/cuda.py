"""Autotuning on a GPU: runs the search where a fault can do no harm, and caches its result."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

import roiserve_ops
from roiserve import engines, models, optimize
from roiserve.core.errors import ModelError
from roiserve.core.instances import Instances
from roiserve.engines import disk_cache
from roiserve.engines.autotune.child_process import ChildProcess, run_in_process
from roiserve.engines.autotune.errors import (
    CandidateError,
    OutOfResourcesError,
)
from roiserve.engines.autotune.measurement import measure, reference_answers
from roiserve.engines.autotune.search import AutotuneResult, search_plans
from roiserve.engines.autotune.self_check import check_kernels
from roiserve.engines.hardware import release_memory
from roiserve.engines.memory_estimate import default_batch_size
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.store.folder import ModelFolder
from roiserve.system.files import source_digest
from roiserve_ops.serving import build

_log = logging.getLogger(__name__)
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_RESULT = TypeAdapter(AutotuneResult)


def autotune_on_cuda(
    folder: ModelFolder, digest: str, device: torch.device, fastest: Plan, options: PlanOptions
) -> Plan:
    """`fastest`, less the fast paths that fail here. `digest` is that of the folder's weights."""
    name = f"{folder.name} on {device}"
    key = digest, folder.spec.model_dump_json(), fastest, options, _environment(device)
    entry = disk_cache.entry_path("trials", *key)
    try:
        result = _RESULT.validate_json(entry.read_bytes())
        _log.info("%s had its trial earlier, as %s records", name, entry)
    except (OSError, ValueError):
        try:
            result = _search_safely(name, folder, device, fastest, options)
        except (ModelError, CandidateError) as error:
            raise ModelError(f"refusing to run {name}: {error}. --device cpu avoids it.") from None
        if result.is_cacheable:
            disk_cache.write_entry(entry, _RESULT.dump_json(result))
    for line in result.timings:
        _log.info("%s in %s", name, line)
    for line in result.warnings:
        _log.warning("warning: %s %s", name, line)
    if not result.plan.tuned_kernels:
        build.use_tuned_kernels(False)
    return result.plan


def _search_safely(
    name: str, folder: ModelFolder, device: torch.device, fastest: Plan, options: PlanOptions
) -> AutotuneResult:
    """Searches in a child process. If none can run, it searches among fewer plans in this one."""
    memory_share = torch.cuda.get_per_process_memory_fraction(device)
    measure_plan = partial(measure, folder.path, device, memory_share=memory_share)

    def set_batch_size(plan: Plan) -> Plan:
        default = default_batch_size(folder.spec, device, plan.precision)
        return replace(plan, batch_size=options.batch_size or default)

    def search(run: Callable[[Callable[[], Any]], Any], up_to: Plan) -> AutotuneResult:
        try:
            reference = run(partial(_init_gpu_and_get_reference, folder.path, device))
        except CandidateError as error:  # nothing of the model has run on the GPU yet
            raise OutOfResourcesError(str(error)) from None
        result = search_plans(
            up_to, options, reference, lambda plan: run(partial(measure_plan, set_batch_size(plan)))
        )
        return replace(result, plan=set_batch_size(result.plan))

    _log.info("Trying the fast paths for %s, in another process", name)
    try:
        with ChildProcess() as child:
            return search(child.run, fastest)
    except OutOfResourcesError as error:  # a crash or a hang is not repeated in the server
        _log.warning(
            "warning: %s cannot be tried in another process, so this one tries its precision and "
            "the fast paths that flags ask for: %s",
            *(name, error),
        )
    # A fault here would end the server, so nothing is risked that the user has not asked for.
    graphs = fastest.graphs and bool(options.graphs)
    fusion = fastest.fusion and bool(options.fusion)
    cautious = replace(fastest, graphs=graphs, tuned_kernels=False, fusion=fusion)
    result = search(run_in_process, cautious)
    release_memory()
    return replace(result, is_cacheable=False)


def _init_gpu_and_get_reference(path: Path, device: torch.device) -> list[Instances]:
    """Opens the GPU, which may admit no second process, and gives the CPU's answers."""
    torch.empty(1, device=device)
    return reference_answers(path)


def require_tuned_kernels(device: torch.device, family: str) -> None:
    """Checks the kernels for ONNX Runtime, which cannot fall back on the plain ones."""
    try:
        with ChildProcess() as child:
            child.run(partial(check_kernels, device, family))
    except CandidateError as error:
        raise ModelError(
            f"ONNX Runtime cannot use {device}, but --engine torch may. {error}"
        ) from None


def _environment(device: torch.device) -> tuple[object, ...]:
    """The hardware and software that a result holds for."""
    driver = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ""
    libraries = torch.__version__, torch.backends.cudnn.version()
    code = source_digest(engines, models, optimize, roiserve_ops)
    return torch.cuda.get_device_name(device), driver, build.digest(), libraries, code
