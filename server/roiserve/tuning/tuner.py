"""Tunes a model: chooses on one half of the photos, confirms on the other, and times the result."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from roiserve.convert.calibrate import measure_ranges
from roiserve.core.errors import DataError
from roiserve.optimize import cpu_supports_precision
from roiserve.optimize.calibration import quantisable_convolutions
from roiserve.store.folder import (
    Model,
)
from roiserve.tuning.candidates import Candidate, exact_candidate
from roiserve.tuning.confirmation import confirm, fastest
from roiserve.tuning.ground_truth import BOXES
from roiserve.tuning.loss import Loss
from roiserve.tuning.reference import Half, Reference
from roiserve.tuning.runner import Runner
from roiserve.tuning.samples import Sample, read_halves, typical_size
from roiserve.tuning.search import Search
from roiserve.tuning.timing import time_candidates
from roiserve.tuning.work import WorkCounter

_log = logging.getLogger(__name__)
MIN_OBJECTS = 30
_MIN_AP = 10.0
_CALIBRATION_SAMPLES = 16


@dataclass(frozen=True)
class Tuning:
    """All that was measured."""

    runner: Runner
    budget: float
    halves: tuple[Half, Half]
    reference: str
    """What the answers were scored against, in words."""
    losses: Mapping[Candidate, Loss]
    """On the half that chose."""
    confirmations: Mapping[Candidate, Loss]
    """On the other half, in the order of the attempts."""
    seconds: Mapping[Candidate, float]
    """For one image, of the candidates that are worth showing. The first is the exact model."""

    @property
    def chosen(self) -> Candidate:
        """The last attempt, since the first that holds ends them."""
        return list(self.confirmations)[-1]

    @property
    def has_gained(self) -> bool:
        return self.chosen != exact_candidate(self.runner.spec)


def tune(model: Model, device: torch.device, photos: Path, budget: float) -> Tuning:
    """`budget` is in points of AP."""
    first, second = read_halves(photos, model.spec)
    runner = _make_runner(model, device, first)
    _log.info("Running the exact model on %d images", len(first) + len(second))
    reference = Reference(runner, [*first, *second])
    choosing, confirming = (_measure_half(reference, samples) for samples in (first, second))

    search, work = Search(runner, choosing, budget), WorkCounter(runner, typical_size(first))
    confirmations = dict[Candidate, Loss]()
    for base in search.precisions():  # the last is the exact one, which cannot fail
        passed = search.explore(base)
        confirmations |= confirm(runner, passed, work, confirming, budget)
        *_, chosen = confirmations
        if confirmations[chosen].is_within(budget):
            break

    shown = _worth_showing(search.losses, passed, work)
    shown = list(dict.fromkeys([exact_candidate(runner.spec), *shown, *confirmations]))
    _log.info("Timing %d settings", len(shown))
    seconds = time_candidates(runner, shown, first)
    halves, losses = (choosing, confirming), search.losses
    return Tuning(runner, budget, halves, reference.description, losses, confirmations, seconds)


def _make_runner(model: Model, device: torch.device, samples: Sequence[Sample]) -> Runner:
    has_int8 = device.type == "cpu" and cpu_supports_precision("int8")
    if not (has_int8 and quantisable_convolutions(model.detector)):
        return Runner(model, device, {})
    sizing = model.spec.preprocessing.sizing
    images = [sample.decode(sizing) for sample in samples[:_CALIBRATION_SAMPLES]]
    return Runner(model, device, measure_ranges(model, images))


def _measure_half(reference: Reference, samples: Sequence[Sample]) -> Half:
    half = reference.measure(samples)
    if (objects := sum(half.meter.objects_by_class(BOXES).values())) < MIN_OBJECTS:
        raise DataError(
            f"half of the photos hold {objects:.0f} objects, which is too few to tell what the "
            f"model would lose. It takes {MIN_OBJECTS} in each half, so give it more photos of "
            f"what it is to find."
        )
    if (ap := half.meter.exact_box_ap) < _MIN_AP:
        raise DataError(
            f"the exact model scores an AP of only {ap:.1f} against {reference.description}, so it "
            f"has too little to lose. Check that the model and the photos' labels belong together."
        )
    return half


def _worth_showing(
    losses: Mapping[Candidate, Loss], passed: Sequence[Candidate], work: WorkCounter
) -> list[Candidate]:
    """Each precision alone, and in the last the best for each choice of levels and each size."""
    base, groups = passed[0], defaultdict(list)
    for x in losses:
        if x.precision == base.precision:
            groups[x.levels if x.sides == base.sides else x.sides].append(x)
    shown = [x for x in losses if x._replace(precision=base.precision) == base]
    for group in groups.values():
        within = [candidate for candidate in group if candidate in passed]
        shown.append(
            fastest(within, work) if within else min(group, key=lambda x: losses[x].points)
        )
    return sorted(shown, key=list(losses).index)
