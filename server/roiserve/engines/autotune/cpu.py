"""Autotuning on a CPU: times a model's candidate plans once, and caches the times."""

import logging
import math
import time
from collections.abc import Sequence

import torch
from pydantic import TypeAdapter

import roiserve_ops
from roiserve import models, optimize
from roiserve.engines import disk_cache
from roiserve.engines.autotune.measurement import sample_images
from roiserve.engines.builder import build_engine
from roiserve.engines.plan import Plan
from roiserve.store.folder import ModelFolder
from roiserve.system.files import source_digest
from roiserve.system.resources import cpu_model

_log = logging.getLogger(__name__)
_TIMINGS = TypeAdapter(dict[str, float])
_ROUNDS = 4  # of which the first pays for warming up


def autotune_on_cpu(folder: ModelFolder, plans: Sequence[Plan]) -> Plan:
    """The fastest plan. It is the same at every start, while the network and the machine are."""
    # The weights are no part of the key, so a retrained model is not timed beside live traffic.
    machine = cpu_model(), torch.get_num_threads(), torch.__version__
    code = source_digest(models, optimize, roiserve_ops)
    key = folder.spec.model_dump_json(), list(map(str, plans)), machine, code
    entry = disk_cache.entry_path("timings", *key)
    try:
        stored = _TIMINGS.validate_json(entry.read_bytes())
        seconds = {plan: stored[str(plan)] for plan in plans}
    except (OSError, ValueError, KeyError):
        _log.info("Timing %s in %s", folder.name, " and ".join(plan.precision for plan in plans))
        seconds = _time_plans(folder, plans)
        disk_cache.write_entry(
            entry, _TIMINGS.dump_json({str(plan): seconds[plan] for plan in plans})
        )
    for plan in plans:
        _log.info("%s takes %.0f ms an image by %s", folder.name, 1000 * seconds[plan], plan)
    return min(plans, key=seconds.__getitem__)


def _time_plans(folder: ModelFolder, plans: Sequence[Plan]) -> dict[Plan, float]:
    """Each plan's least time for one image. They take turns, so other load slows them alike."""
    engines = {plan: build_engine(folder, folder.load, torch.device("cpu"), plan) for plan in plans}
    image = sample_images(folder.spec.preprocessing.sizing)[0]
    seconds = dict.fromkeys(plans, math.inf)
    for _ in range(_ROUNDS):
        for plan, engine in engines.items():
            started = time.perf_counter()
            engine.run([image])
            seconds[plan] = min(seconds[plan], time.perf_counter() - started)
    return seconds
