"""A greedy search for the CUDA fast paths to keep, by measurements of candidate plans.

The CPU's float32 answers are the reference. The baseline, which is the plain model in float32, has
to give them. Each fast path is then added in turn, and is dropped if that candidate fails, gives
other answers, or is slower.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import NamedTuple

from roiserve.core.errors import ModelError
from roiserve.core.instances import Instances
from roiserve.engines.autotune.errors import (
    CandidateError,
    TransientCandidateError,
)
from roiserve.engines.autotune.parity import find_mismatch
from roiserve.engines.plan import FAST_PATHS, Plan, PlanOptions

_MAX_SLOWDOWN = 1.05  # timings are noisy


class Measurement(NamedTuple):
    """What one plan gave, and how long it took."""

    answers: Sequence[tuple[int, Instances]]
    """For each image that was run, its index among the samples and what was found."""
    seconds: Sequence[tuple[int, float]]
    """For each batch, its size and its time."""
    was_short_of_memory: bool = False
    """Whether the plan's largest batch did not fit, and so was not tried."""


@dataclass
class AutotuneResult:
    """The plan that has passed, and what to tell the user."""

    plan: Plan
    timings: list[str] = field(default_factory=list)
    """A line for each candidate that was measured."""
    warnings: list[str] = field(default_factory=list)
    """Each follows the model's name."""
    is_cacheable: bool = True
    """Whether another search on this machine would end the same way."""


def search_plans(
    fastest: Plan,
    options: PlanOptions,
    reference: Sequence[Instances],
    measure: Callable[[Plan], Measurement],
) -> AutotuneResult:
    """Finds the best plan up to `fastest`. `reference` has the CPU's answer for each image.

    Raises `CandidateError` if the baseline, or a precision that `options` names, cannot be
    measured. Raises `ModelError` if the baseline is wrong. A path that `options` asks for may be
    slower, but must still be right.
    """
    baseline = Plan(fastest.engine, "fp32", fastest.batch_size)
    result = AutotuneResult(baseline)

    def measure_and_record(plan: Plan) -> Measurement:
        measurement = measure(plan)
        result.timings.append(f"{plan}: {_describe(measurement)}")
        result.is_cacheable &= not measurement.was_short_of_memory
        return measurement

    best = measure_and_record(baseline)
    if mismatch := _first_mismatch(reference, best):
        raise ModelError(f"even with no fast path, {mismatch}")

    def try_candidate(candidate: Plan, fast_path: str, may_be_slower: bool) -> None:
        nonlocal best
        try:
            measurement = measure_and_record(candidate)
            _require_same_answers(reference, measurement)
            if not may_be_slower:
                _require_no_slower(measurement, best)
            result.plan, best = candidate, measurement
        except CandidateError as error:
            result.warnings.append(f"runs without {fast_path}: {error}")
            result.is_cacheable &= not isinstance(error, TransientCandidateError)

    reduced = replace(baseline, precision=fastest.precision)
    if reduced != baseline and options.precision == "auto":
        try_candidate(reduced, reduced.precision, may_be_slower=True)
    elif reduced != baseline:
        result.plan, best = reduced, measure_and_record(reduced)
        if mismatch := _first_mismatch(reference, best):
            result.warnings.append(f"runs in {reduced.precision}, as asked, although {mismatch}")
            own_answers = dict(best.answers)  # which the fast paths must then give
            reference = [own_answers.get(image, answer) for image, answer in enumerate(reference)]

    # Graphs go first. Without them the host sets the pace, and hides what the others change.
    for field_name, fast_path in FAST_PATHS.items():
        if getattr(fastest, field_name):
            candidate = replace(result.plan, **{field_name: True})  # type: ignore[arg-type]
            try_candidate(candidate, fast_path, bool(getattr(options, field_name, None)))

    result.plan = replace(result.plan, jpeg=fastest.jpeg)
    return result


def _describe(measurement: Measurement) -> str:
    times = (f"{1000 * time:.2f} ms for a batch of {size}" for size, time in measurement.seconds)
    return ", ".join(times)


def _require_no_slower(candidate: Measurement, best: Measurement) -> None:
    def seconds_per_image(measurement: Measurement) -> float:
        return geometric_mean(time / size for size, time in measurement.seconds)

    slowdown = seconds_per_image(candidate) / seconds_per_image(best)
    if slowdown > _MAX_SLOWDOWN:
        raise TransientCandidateError(f"it takes {slowdown:.2f} times as long")


def _require_same_answers(reference: Sequence[Instances], candidate: Measurement) -> None:
    if mismatch := _first_mismatch(reference, candidate):
        raise CandidateError(mismatch)
    if not any(len(reference[image]) for image, _ in candidate.answers):
        raise CandidateError("the model finds nothing in the trial's images, so there is no proof")


def _first_mismatch(reference: Sequence[Instances], candidate: Measurement) -> str | None:
    mismatches = (find_mismatch(reference[image], found) for image, found in candidate.answers)
    return next(filter(None, mismatches), None)
