"""Puts a CUDA plan on trial on the GPU that is to run it, and remembers the verdict."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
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
from roiserve.engines.autotune.child_process import TrialProcess, run_here
from roiserve.engines.autotune.measurement import answers_on_cpu, measure
from roiserve.engines.autotune.selection import (
    Measurement,
    NoRoomError,
    TrialError,
    Verdict,
    run_trial,
)
from roiserve.engines.autotune.self_check import check_kernels
from roiserve.engines.hardware import release_memory
from roiserve.engines.memory import default_batch_size
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.store.folder import ModelFolder
from roiserve.system.files import cache_folder, source_digest
from roiserve_common.files import write_atomically
from roiserve_ops.serving import build

_log = logging.getLogger(__name__)
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_RECORD = TypeAdapter(Verdict)


def proven_plan(
    folder: ModelFolder, digest: str, device: torch.device, fastest: Plan, options: PlanOptions
) -> Plan:
    """The part of `fastest` that passes its trial. `digest` is that of the folder's weights."""
    name = f"{folder.name} on {device}"
    record = _record_path(digest, folder.spec.model_dump_json(), fastest, options, _setup(device))
    try:
        verdict = _RECORD.validate_json(record.read_bytes())
        _log.info("%s had its trial earlier, as %s records", name, record)
    except (OSError, ValueError):
        try:
            verdict = _hold_trial(name, folder, device, fastest, options)
        except (ModelError, TrialError) as error:
            raise ModelError(f"refusing to run {name}: {error}. --device cpu avoids it.") from None
        if verdict.is_lasting:
            with suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(record, _RECORD.dump_json(verdict))
    for line in verdict.timings:
        _log.info("%s in %s", name, line)
    for line in verdict.warnings:
        _log.warning("warning: %s %s", name, line)
    if not verdict.plan.tuned_kernels:
        build.use_tuned_kernels(False)
    return verdict.plan


def _hold_trial(
    name: str, folder: ModelFolder, device: torch.device, fastest: Plan, options: PlanOptions
) -> Verdict:
    memory_share = torch.cuda.get_per_process_memory_fraction(device)

    def with_its_batch_size(plan: Plan) -> Plan:
        default = default_batch_size(folder.spec, device, plan.precision)
        return replace(plan, batch_size=options.batch_size or default)

    def trial(run: Callable[[Callable[[], Any]], Any], up_to: Plan) -> Verdict:
        def measure_plan(plan: Plan) -> Measurement:
            arguments = (memory_share, folder.path, device, with_its_batch_size(plan))
            measurement: Measurement = run(partial(_measure_within, *arguments))
            return measurement

        try:
            expected = run(partial(_begin, folder.path, device))
        except TrialError as error:  # nothing of the model has run on the GPU yet
            raise NoRoomError(str(error)) from None
        verdict = run_trial(up_to, options, expected, measure_plan)
        return replace(verdict, plan=with_its_batch_size(verdict.plan))

    _log.info("Trying the fast paths for %s, in another process", name)
    try:
        with TrialProcess() as child:
            return trial(child.run, fastest)
    except NoRoomError as error:  # a crash or a hang is not repeated in the server
        _log.warning(
            "warning: %s cannot be tried in another process, so this one tries its precision and "
            "the fast paths that flags ask for: %s",
            *(name, error),
        )
    # A fault here would end the server, so nothing is risked that the user has not asked for.
    graphs = fastest.graphs and bool(options.graphs)
    fusion = fastest.fusion and bool(options.fusion)
    cautious = replace(fastest, graphs=graphs, tuned_kernels=False, fusion=fusion)
    verdict = trial(run_here, cautious)
    release_memory()
    return replace(verdict, is_lasting=False)


def _begin(path: Path, device: torch.device) -> list[Instances]:
    """Opens the GPU, which may admit no second process, and gives the CPU's answers."""
    torch.empty(1, device=device)
    return answers_on_cpu(path)


def _measure_within(
    memory_share: float, path: Path, device: torch.device, plan: Plan
) -> Measurement:
    torch.cuda.set_per_process_memory_fraction(memory_share, device)
    return measure(path, device, plan)


def require_tuned_kernels(device: torch.device, family: str) -> None:
    """Checks the kernels for ONNX Runtime, which cannot fall back on the plain ones."""
    try:
        with TrialProcess() as child:
            child.run(partial(check_kernels, device, family))
    except TrialError as error:
        raise ModelError(
            f"ONNX Runtime cannot use {device}, but --engine torch may. {error}"
        ) from None


def _setup(device: torch.device) -> tuple[object, ...]:
    """The hardware and software that a trial's result holds for."""
    driver = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ""
    libraries = torch.__version__, torch.backends.cudnn.version()
    code = source_digest(engines, models, optimize, roiserve_ops)
    return torch.cuda.get_device_name(device), driver, build.digest(), libraries, code


def _record_path(*key: object) -> Path:
    return cache_folder() / "trials" / hashlib.sha256(repr(key).encode()).hexdigest()
