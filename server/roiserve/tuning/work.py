"""Counts a candidate's arithmetic, so that the choice among them does not rest on a noisy clock."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from roiserve.core.images import Size
from roiserve.models.detector import ImageBatch
from roiserve.tuning.candidates import Candidate, Levels, Precision, exact_candidate
from roiserve.tuning.runner import Runner

_SIDES = (128, 256)
_PROPOSALS = 20


class _Work(NamedTuple):
    per_pixel: float
    per_proposal: float


class WorkCounter:
    """The operations with which a candidate finds the boxes in an image of one size."""

    def __init__(self, runner: Runner, size: Size) -> None:
        self._runner, self._size = runner, size
        self._by_levels = cache(self._count)

    def __call__(self, candidate: Candidate) -> float:
        work, (short, long) = self._by_levels(candidate.levels), candidate.sides
        sizing = replace(self._runner.spec.preprocessing.sizing, short_side=short, long_side=long)
        return (
            work.per_pixel * sizing.resized(self._size).area
            + work.per_proposal * candidate.proposals
        )

    def _count(self, levels: Levels) -> _Work:
        """Two canvases tell the work that grows with the pixels from the work that does not."""
        exact = exact_candidate(self._runner.spec)
        proposals = min(exact.proposals, _PROPOSALS)
        model = self._runner.plain_model(Candidate(Precision(), exact.sides, levels, proposals))
        counts = []
        for side in _SIDES:
            batch = ImageBatch(torch.zeros(1, 3, side, side), torch.full((1, 2), float(side)))
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                model.detector.find_boxes(batch._replace(row_limits=torch.zeros(1, 2)))
            counts.append(counter.get_total_flops())
        small, large = (side * side for side in _SIDES)
        per_pixel = (counts[1] - counts[0]) / (large - small)
        return _Work(per_pixel, max(counts[0] - per_pixel * small, 0) / max(proposals, 1))
