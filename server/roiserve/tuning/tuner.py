"""Tunes a model: chooses on one half of the photos, confirms on the other, and times the result."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from roiserve.convert.calibrate import measure_ranges
from roiserve.core.errors import DataError, ModelError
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
from roiserve.tuning.samples import Sample, read_halves
from roiserve.tuning.search import Search
from roiserve.tuning.timing import time_candidates
from roiserve.tuning.work import WorkCounter
from roiserve_common.files import write_atomically
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
MIN_OBJECTS = 30
_CALIBRATION_SAMPLES = 16
_NEGLIGIBLE_WORK = 0.03


@dataclass(frozen=True)
class Tuning:
    """All that was measured."""

    runner: Runner
    budget: float
    chosen: Candidate
    halves: tuple[Half, Half]
    uses_labels: bool
    losses: Mapping[Candidate, Loss]
    """On the half that chose."""
    confirmations: Mapping[Candidate, Loss]
    """On the other half, in the order of the attempts. The last is that of `chosen`."""
    seconds: Mapping[Candidate, float]
    """For one image, of the candidates that are worth showing. The first is the exact model."""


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

    search = Search(runner, choosing, budget)
    passed, work = search.run(), WorkCounter(runner)
    confirmations = _confirm(runner, passed, work, confirming, budget)
    *_, chosen = confirmations

    shown = _worth_showing(search.losses, passed, work)
    shown = list(dict.fromkeys([exact_candidate(runner.spec), *shown, *confirmations]))
    _log.info("Timing %d settings", len(shown))
    seconds = time_candidates(runner, shown, first)
    uses_labels = bool(reference.labelled[BOXES])
    halves = (choosing, confirming)
    return Tuning(
        runner, budget, chosen, halves, uses_labels, search.losses, confirmations, seconds
    )


def save_tuned(tuning: Tuning, folder: Path) -> None:
    """Writes an ordinary model folder, whose calibration allows the chosen precision alone."""
    model, precision = tuning.runner.plain_model(tuning.chosen), tuning.chosen.precision.name
    loss = round(tuning.confirmations[tuning.chosen].points, 2)
    spec = model.spec.model_copy(update={"tuning": TuningSpec(max_loss=tuning.budget, loss=loss)})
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
    return half


def _confirm(
    runner: Runner, passed: Sequence[Candidate], work: WorkCounter, half: Half, budget: float
) -> dict[Candidate, Loss]:
    """Runs the fastest as it would be served, and steps back for as long as that loses too much."""
    confirmations = {}
    while passed:
        candidate = _fastest(passed, work)
        engine, matches = runner.engine(candidate), []
        for index, sample in track_progress(
            enumerate(half.samples), len(half.samples), "Confirming"
        ):
            matches.append(half.meter.match(index, runner.predict(engine, sample)))
        loss = confirmations[candidate] = half.meter.loss(matches)
        _log.info("On the other half, the fastest that is left loses %.1f", loss.points)
        if loss.is_within(budget):
            return confirmations
        passed = [x for x in passed if x.is_more_cautious_than(candidate)]
    return confirmations | {exact_candidate(runner.spec): Loss(0, 0)}


def _fastest(candidates: Sequence[Candidate], work: WorkCounter) -> Candidate:
    """Of those that do about the least work, the most cautious."""
    enough = (1 + _NEGLIGIBLE_WORK) * min(map(work, candidates))
    return max((x for x in candidates if work(x) <= enough), key=lambda x: (work(x), x.proposals))


def _worth_showing(
    losses: Mapping[Candidate, Loss], passed: Sequence[Candidate], work: WorkCounter
) -> list[Candidate]:
    """The precision alone, and the best number of proposals for each choice of the rest."""
    groups = defaultdict(list)
    for candidate in losses:
        groups[candidate._replace(proposals=0)].append(candidate)
    shown = [passed[0]]
    for group in groups.values():
        within = [candidate for candidate in group if candidate in passed]
        shown.append(
            _fastest(within, work) if within else min(group, key=lambda x: losses[x].points)
        )
    return sorted(shown, key=list(losses).index)
