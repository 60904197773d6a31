"""Confirms the search's choice on the half of the photos that had no part in it."""

import logging
import math
from collections.abc import Sequence

from roiserve.core.errors import PrecisionOverflowError
from roiserve.tuning.candidates import Candidate, exact_candidate
from roiserve.tuning.loss import Loss
from roiserve.tuning.reference import Half
from roiserve.tuning.runner import Runner
from roiserve.tuning.work import WorkCounter
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_MAX_ATTEMPTS = 4  # on the second half, before the precision alone is tried
_NEGLIGIBLE_WORK = 0.03


def confirm(
    runner: Runner, passed: Sequence[Candidate], work: WorkCounter, half: Half, budget: float
) -> dict[Candidate, Loss]:
    """Runs the fastest, and steps back towards `passed[0]` for as long as it loses too much."""
    base, confirmations = passed[0], dict[Candidate, Loss]()
    while base not in confirmations:
        candidate = fastest(passed, work) if passed and len(confirmations) < _MAX_ATTEMPTS else base
        loss = confirmations[candidate] = _loss_in_engine(runner, candidate, half)
        _log.info("On the other half, the fastest that is left loses %.1f", loss.points)
        if loss.is_within(budget):
            break
        passed = _steps_back(passed, candidate, base)
    return confirmations


def _steps_back(passed: Sequence[Candidate], failed: Candidate, base: Candidate) -> list[Candidate]:
    """Those that undo the search's last kind of step: the size, the levels or the proposals."""
    if failed.sides != base.sides:
        undone = [x for x in passed if x.sides > failed.sides]
    elif failed.levels != base.levels:
        undone = [x for x in passed if x.sides == base.sides and x.levels < failed.levels]
    else:
        same_view = (x for x in passed if (x.sides, x.levels) == (base.sides, base.levels))
        undone = [x for x in same_view if x.proposals > 2 * failed.proposals]
    # The proposals may have been the cause, and a few more cost little.
    return [x for x in undone if x.proposals > failed.proposals or x.proposals == base.proposals]


def _loss_in_engine(runner: Runner, candidate: Candidate, half: Half) -> Loss:
    if candidate == exact_candidate(runner.spec):
        return Loss(0, 0)
    engine, samples = runner.engine(candidate), half.samples
    answers = (
        runner.predict(engine, x) for x in track_progress(samples, len(samples), "Confirming")
    )
    try:
        return half.meter.loss([half.meter.match(*pair) for pair in enumerate(answers)])
    except PrecisionOverflowError:
        return Loss(math.inf, 0)


def fastest(candidates: Sequence[Candidate], work: WorkCounter) -> Candidate:
    """The one with the least work, or one with negligibly more, which has more to spare."""
    enough = (1 + _NEGLIGIBLE_WORK) * min(map(work, candidates))
    return max((x for x in candidates if work(x) <= enough), key=lambda x: (work(x), x.proposals))
