"""Tunes a model: chooses on one half of the photos, confirms on the other, and times the result."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from roiserve.convert.calibrate import measure_ranges
from roiserve.core.errors import DataError, ModelError, PrecisionOverflowError
from roiserve.optimize import cpu_supports_precision
from roiserve.optimize.calibration import quantisable_convolutions
from roiserve.spec import TuningSpec
from roiserve.store.calibration_file import LOWER_PRECISIONS, CalibrationFile, serialise
from roiserve.store.folder import (
    CALIBRATION_FILE,
    Model,
    ModelFolder,
    read_with_digest,
    save_model,
)
from roiserve.tuning.candidates import Candidate, TunableSpec, exact_candidate
from roiserve.tuning.ground_truth import BOXES
from roiserve.tuning.loss import Loss
from roiserve.tuning.reference import Half, Reference
from roiserve.tuning.runner import Runner
from roiserve.tuning.samples import Sample, read_halves, typical_size
from roiserve.tuning.search import Search
from roiserve.tuning.timing import time_candidates
from roiserve.tuning.work import WorkCounter
from roiserve_common.files import write_atomically
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
MIN_OBJECTS = 30
_MIN_AP = 10.0
_MAX_ATTEMPTS = 4  # on the second half, before the precision alone is tried
_CALIBRATION_SAMPLES = 16
_NEGLIGIBLE_WORK = 0.03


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


def load_tunable(folder: ModelFolder) -> Model:
    """Raises `ModelError` for a model that tuning can do nothing with."""
    if not isinstance(folder.spec, TunableSpec):
        raise ModelError(
            f"a {folder.spec.family} model has no proposals, pyramid or int8 form to tune"
        )
    if folder.spec.tuning:
        raise ModelError(
            f"{folder.name} is already tuned, and the losses would add up. Tune its original."
        )
    if folder.graph.exists() and not folder.weights.exists():
        raise ModelError(
            f"{folder.name} exists only as an ONNX graph, which cannot be changed. To make it "
            f"faster, import it again with --proposals or --short-side."
        )
    return folder.load()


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
        confirmations |= _confirm(runner, passed, work, confirming, budget)
        *_, chosen = confirmations
        if confirmations[chosen].is_within(budget):
            break

    shown = _worth_showing(search.losses, passed, work)
    shown = list(dict.fromkeys([exact_candidate(runner.spec), *shown, *confirmations]))
    _log.info("Timing %d settings", len(shown))
    seconds = time_candidates(runner, shown, first)
    halves, losses = (choosing, confirming), search.losses
    return Tuning(runner, budget, halves, reference.description, losses, confirmations, seconds)


def save_tuned(tuning: Tuning, folder: Path) -> None:
    """Writes an ordinary model folder, whose calibration allows the chosen precision alone."""
    model, precision = tuning.runner.plain_model(tuning.chosen), tuning.chosen.precision.name
    loss = round(tuning.confirmations[tuning.chosen].points, 2)
    allows_fp16 = tuning.runner.device.type != "cuda" or precision == "fp16"
    record = TuningSpec(max_loss=tuning.budget, loss=loss, allows_fp16=allows_fp16)
    spec = model.spec.model_copy(update={"tuning": record})
    save_model(folder, spec, model.detector)
    if precision in LOWER_PRECISIONS:
        ranges = model.calibration or {}
        float_layers = quantisable_convolutions(model.detector).keys() - ranges.keys()
        calibration = CalibrationFile(ranges, (precision,), float_layers)
        _, digest = read_with_digest(ModelFolder(folder, spec).weights)
        write_atomically(folder / CALIBRATION_FILE, serialise(calibration, spec, digest))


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


def _confirm(
    runner: Runner, passed: Sequence[Candidate], work: WorkCounter, half: Half, budget: float
) -> dict[Candidate, Loss]:
    """Runs the fastest, and steps back towards `passed[0]` for as long as it loses too much."""
    base, confirmations = passed[0], dict[Candidate, Loss]()
    while base not in confirmations:
        candidate = (
            _fastest(passed, work) if passed and len(confirmations) < _MAX_ATTEMPTS else base
        )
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


def _fastest(candidates: Sequence[Candidate], work: WorkCounter) -> Candidate:
    """The one with the least work, or one with negligibly more, which has more to spare."""
    enough = (1 + _NEGLIGIBLE_WORK) * min(map(work, candidates))
    return max((x for x in candidates if work(x) <= enough), key=lambda x: (work(x), x.proposals))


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
            _fastest(within, work) if within else min(group, key=lambda x: losses[x].points)
        )
    return sorted(shown, key=list(losses).index)
