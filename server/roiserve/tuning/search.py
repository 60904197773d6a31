"""Searches for the candidates whose loss on one half of the samples is within the budget."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
_SPARE_PROPOSALS = 4  # times the fewest that were enough with every level


class Search:
    """Settles the precision, and then lowers the proposals, the levels and the size in rounds."""

    def __init__(self, runner: Runner, half: Half, budget: float) -> None:
        self._runner, self._half, self._budget = runner, half, budget
        self.losses: dict[Candidate, Loss] = {}
        """Of all that were tried, in that order."""

    def precisions(self) -> Iterator[Candidate]:
        """The model in each precision that leaves a part of the budget, the fastest first."""
        exact = exact_candidate(self._runner.spec)
        for precision in precisions_to_try(self._runner, self._half.samples):
            candidate = exact._replace(precision=precision)
            if candidate == exact:
                self.losses[exact] = Loss(0, 0)
            else:
                self._measure([candidate], f"Trying {precision}")
                _log.info("In %s, the loss is %.1f", precision, self.losses[candidate].points)
            if self.losses[candidate].is_within(_PRECISIONS_SHARE_OF_BUDGET * self._budget):
                yield candidate

    def explore(self, base: Candidate) -> list[Candidate]:
        """`base`, and then all that pass in its precision."""
        spec = self._runner.spec
        own_sides, *smaller_sides = sides_to_try(spec)
        all_levels, *fewer_levels = levels_to_try(spec)
        _, *fewer_proposals = counts = proposal_counts_to_try(spec)

        def grid(sides: Sides, levels: Iterable[Levels], counts: list[int]) -> list[Candidate]:
            return [Candidate(base.precision, sides, *rest) for rest in product(levels, counts)]

        passed = [
            base,
            *self._try("fewer proposals", grid(own_sides, [all_levels], fewer_proposals)),
        ]
        fewest = min(candidate.proposals for candidate in passed)
        counts = [count for count in counts if count <= _SPARE_PROPOSALS * fewest]
        passed += self._try("fewer levels", grid(own_sides, fewer_levels, counts))
        at_last_size = list(passed)
        for sides in smaller_sides:
            levels = sorted({candidate.levels for candidate in at_last_size})
            what = f"an input of {sides.short} by {sides.long}"
            at_last_size = self._try(what, grid(sides, levels, counts))
            passed += at_last_size
        return passed

    def _try(self, what: str, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those that are within the budget."""
        if not candidates:
            return []
        self._measure(candidates, f"Trying {what}")
        within = [x for x in candidates if self.losses[x].is_within(self._budget)]
        _log.info("With %s, %d of %d are within the budget", what, len(within), len(candidates))
        return within

    def _measure(self, candidates: Sequence[Candidate], description: str) -> None:
        samples, meter = self._half.samples, self._half.meter
        sweep = track_progress(self._runner.sweep(candidates, samples), len(samples), description)
        matches = defaultdict(list)
        for index, answers in enumerate(sweep):
            for candidate, answer in answers.items():
                matches[candidate].append(meter.match(index, answer))
        self.losses.update((candidate, meter.loss(matches[candidate])) for candidate in candidates)
