"""Times candidates' engines, for the report."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from statistics import mean

from roiserve.core.errors import PrecisionOverflowError
from roiserve.engines.hardware import release_memory
from roiserve.engines.memory_estimate import default_batch_size
from roiserve.tuning.candidates import Candidate
from roiserve.tuning.runner import SCORED_EXTRAS, Runner
from roiserve.tuning.samples import Sample
from roiserve_common.progress import track_progress

_SAMPLES, _ROUNDS = 4, 2


def time_candidates(
    runner: Runner, candidates: Sequence[Candidate], samples: Sequence[Sample]
) -> dict[Candidate, float]:
    """Each one's seconds for an image. A GPU gets full batches, and has room for one at a time."""
    if runner.device.type != "cuda":
        return _time_in_turns(runner, candidates, samples[:_SAMPLES], batch_size=1)
    seconds = dict[Candidate, float]()
    batch_size = default_batch_size(runner.spec, runner.device, "fp32")
    for candidate in candidates:
        release_memory()
        with suppress(PrecisionOverflowError):  # so it has not been chosen, and is left out
            seconds |= _time_in_turns(runner, [candidate], samples[:_SAMPLES], batch_size)
    return seconds


def _time_in_turns(
    runner: Runner, candidates: Sequence[Candidate], samples: Sequence[Sample], batch_size: int
) -> dict[Candidate, float]:
    """They take turns, so that other load slows them alike."""
    engines = {candidate: runner.engine(candidate, batch_size) for candidate in candidates}
    seconds, turns = defaultdict(list), list(product(samples, candidates))
    for sample, candidate in track_progress(turns, len(turns), "Timing"):
        engine, rounds = engines[candidate], []
        batch = [replace(sample.decode(engine.sizing), row_limit=SCORED_EXTRAS)] * batch_size
        engine.prepare(batch)
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            engine.run(batch)
            rounds.append(time.perf_counter() - started)
        seconds[candidate].append(min(rounds) / batch_size)
    return {candidate: mean(seconds[candidate]) for candidate in candidates}
