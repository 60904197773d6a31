"""Searches for the candidates whose loss on one half of the samples is within the budget."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from roiserve.tuning.candidates import (
    Candidate,
    Levels,
    Sides,
    exact_candidate,
    levels_to_try,
    proposal_counts_to_try,
    sides_to_try,
)
from roiserve.tuning.loss import Loss
from roiserve.tuning.precisions import precisions_to_try
from roiserve.tuning.reference import Half
from roiserve.tuning.runner import Runner
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_PRECISIONS_SHARE_OF_BUDGET = 0.5
_SPARE_PROPOSALS = 4  # times the fewest that were enough so far


class Search:
    """Settles the precision, and then lowers the proposals, the levels and the size in rounds."""

    def __init__(self, runner: Runner, half: Half, budget: float) -> None:
        self._runner, self._half, self._budget = runner, half, budget
        self.losses: dict[Candidate, Loss] = {}
        """Of all that were tried, in that order."""

    def run(self) -> list[Candidate]:
        """Returns the candidates that passed, which all have one precision."""
        spec, base = self._runner.spec, self._choose_precision()
        own_sides, *smaller_sides = sides_to_try(spec)
        _, *fewer_levels = levels_to_try(spec)
        passed = [base]

        def try_round(what: str, sides: Sides, levels: Sequence[Levels]) -> list[Candidate]:
            most = _SPARE_PROPOSALS * min(candidate.proposals for candidate in passed)
            counts = [count for count in proposal_counts_to_try(spec) if count <= most]
            if base.proposals and sides == own_sides and levels == [Levels()]:
                counts = proposal_counts_to_try(spec)
            grid = [Candidate(base.precision, sides, *rest) for rest in product(levels, counts)]
            grid = [candidate for candidate in grid if candidate not in self.losses]
            if not grid:
                return []
            self._measure(grid, f"Trying {what}")
            within = [x for x in grid if self.losses[x].is_within(self._budget)]
            _log.info(
                "With %s, %d of %d settings are within the budget", what, len(within), len(grid)
            )
            passed.extend(within)
            return within

        try_round("fewer proposals", own_sides, [Levels()])
        try_round("fewer levels", own_sides, fewer_levels)
        levels = sorted({candidate.levels for candidate in passed})
        for sides in smaller_sides:
            within = try_round(f"an input of {sides.short} by {sides.long}", sides, levels)
            if not (levels := sorted({candidate.levels for candidate in within})):
                break
        return passed

    def _choose_precision(self) -> Candidate:
        """The fastest that leaves a part of the budget to the other settings."""
        exact = exact_candidate(self._runner.spec)
        for precision in precisions_to_try(self._runner, self._half.samples):
            if (candidate := exact._replace(precision=precision)) == exact:
                break
            self._measure([candidate], f"Trying {precision}")
            loss = self.losses[candidate]
            _log.info("In %s, the loss is %.1f", precision, loss.points)
            if loss.is_within(_PRECISIONS_SHARE_OF_BUDGET * self._budget):
                return candidate
        self.losses[exact] = Loss(0, 0)
        return exact

    def _measure(self, candidates: Sequence[Candidate], description: str) -> None:
        samples, meter = self._half.samples, self._half.meter
        sweep = track_progress(self._runner.sweep(candidates, samples), len(samples), description)
        matches = defaultdict(list)
        for index, answers in enumerate(sweep):
            for candidate, answer in answers.items():
                matches[candidate].append(meter.match(index, answer))
        self.losses.update((candidate, meter.loss(matches[candidate])) for candidate in candidates)
