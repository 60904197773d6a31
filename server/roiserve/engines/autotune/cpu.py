"""Times a model's plans on this CPU, once, and remembers the times."""

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress

import torch
from pydantic import TypeAdapter

import roiserve_ops
from roiserve import models, optimize
from roiserve.engines.autotune.measurement import decode_images
from roiserve.engines.engine import Engine
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.store.folder import ModelFolder
from roiserve.system.files import cache_folder, source_digest
from roiserve.system.resources import cpu_model
from roiserve_common.files import write_atomically

_log = logging.getLogger(__name__)
_RECORD = TypeAdapter(dict[str, float])
_ROUNDS = 4  # of which the first pays for warming up


def fastest_on_cpu(folder: ModelFolder, plans: Sequence[Plan]) -> Plan:
    """The same plan at every start, for as long as the network and the machine stay the same."""
    # The weights are no part of the key, so a retrained model is not timed beside live traffic.
    machine = cpu_model(), torch.get_num_threads(), torch.__version__
    code = source_digest(models, optimize, roiserve_ops)
    key = folder.spec.model_dump_json(), list(map(str, plans)), machine, code
    record = cache_folder() / "timings" / hashlib.sha256(repr(key).encode()).hexdigest()
    try:
        stored = _RECORD.validate_json(record.read_bytes())
        seconds = {plan: stored[str(plan)] for plan in plans}
    except (OSError, ValueError, KeyError):
        _log.info("Timing %s in %s", folder.name, " and ".join(plan.precision for plan in plans))
        seconds = _time_plans(folder, plans)
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(
                record, _RECORD.dump_json({str(plan): seconds[plan] for plan in plans})
            )
    for plan in plans:
        _log.info("%s takes %.0f ms an image by %s", folder.name, 1000 * seconds[plan], plan)
    return min(plans, key=seconds.__getitem__)


def _time_plans(folder: ModelFolder, plans: Sequence[Plan]) -> dict[Plan, float]:
    """Each plan's least time for one image. They take turns, so other load slows them alike."""
    engines = {plan: _open(folder, plan) for plan in plans}
    image = decode_images(folder.spec.preprocessing.sizing)[0]
    seconds = dict.fromkeys(plans, math.inf)
    for _ in range(_ROUNDS):
        for plan, engine in engines.items():
            started = time.perf_counter()
            engine.run([image])
            seconds[plan] = min(seconds[plan], time.perf_counter() - started)
    return seconds


def _open(folder: ModelFolder, plan: Plan) -> Engine:
    if plan.engine == "onnxruntime":
        from roiserve.engines.onnx_runtime import OnnxRuntimeEngine  # slow to import

        return OnnxRuntimeEngine(folder, torch.device("cpu"), plan)
    return CpuEngine(folder.load(), plan)
