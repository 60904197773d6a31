"""Decides which of a CUDA plan's fast paths to keep, from measurements of the candidates.

The CPU's float32 answers are the reference. The plain model in float32 has to give them. Each fast
path is then added in turn, and is dropped if the plan fails, gives other answers, or is slower.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import NamedTuple

from roiserve.core.errors import ModelError
from roiserve.core.instances import Instances
from roiserve.engines.autotune.parity import disagreement
from roiserve.engines.plan import FEATURES, Plan, PlanOptions

_MAX_SLOWDOWN = 1.05  # timings are noisy


class TrialError(Exception):
    """A candidate could not be measured, or its measurement rules it out."""


class TransientTrialError(TrialError):
    """The same, for a cause that a busy GPU could explain: time, or memory."""


class NoRoomError(TransientTrialError):
    """The child could not start, or ran out of memory. The server's own process may have room."""


class Measurement(NamedTuple):
    """What one plan gave, and how long it took."""

    answers: Sequence[tuple[int, Instances]]
    """For each image that was run, its image's number and what was found."""
    seconds: Sequence[tuple[int, float]]
    """For each batch, its size and its time."""
    was_short_of_memory: bool = False
    """Whether the plan's largest batch did not fit, and so was not tried."""


@dataclass
class Verdict:
    """The plan that has passed, and what to tell the user."""

    plan: Plan
    timings: list[str] = field(default_factory=list)
    """A line for each candidate that was measured."""
    warnings: list[str] = field(default_factory=list)
    """Each follows the model's name."""
    is_lasting: bool = True
    """Whether another trial on this machine would end the same way."""

    def drop(self, path: str, error: TrialError) -> None:
        self.warnings.append(f"runs without {path}: {error}")
        self.is_lasting &= not isinstance(error, TransientTrialError)


def run_trial(
    fastest: Plan,
    options: PlanOptions,
    expected: Sequence[Instances],
    measure: Callable[[Plan], Measurement],
) -> Verdict:
    """Finds the best plan up to `fastest`. `expected` has the CPU's answer for each image.

    Raises `TrialError` if the plain model, or a precision that `options` names, cannot be measured.
    Raises `ModelError` if the plain model is wrong. A path that `options` asks for may be slower,
    but must still be right.
    """
    in_float32 = Plan(fastest.engine, "fp32", fastest.batch_size)
    verdict = Verdict(in_float32)

    def measured(plan: Plan) -> Measurement:
        measurement = measure(plan)
        verdict.timings.append(f"{plan}: {_describe(measurement)}")
        verdict.is_lasting &= not measurement.was_short_of_memory
        return measurement

    best = measured(in_float32)
    if fault := _first_disagreement(expected, best):
        raise ModelError(f"even with no fast path, {fault}")

    rounded = replace(in_float32, precision=fastest.precision)
    if rounded != in_float32 and options.precision == "auto":
        try:
            measurement = measured(rounded)
            _require_same_answers(expected, measurement)
            verdict.plan, best = rounded, measurement
        except TrialError as error:
            verdict.drop(fastest.precision, error)
    elif rounded != in_float32:
        verdict.plan, best = rounded, measured(rounded)
        if fault := _first_disagreement(expected, best):
            verdict.warnings.append(f"runs in {rounded.precision}, as asked, although {fault}")
            own_answers = dict(best.answers)  # which the fast paths must then give
            expected = [own_answers.get(image, one) for image, one in enumerate(expected)]

    # Graphs go first. Without them the host sets the pace, and hides what the others change.
    for feature in (one for one in FEATURES if getattr(fastest, one)):
        candidate = replace(verdict.plan, **{feature: True})  # type: ignore[arg-type]
        try:
            measurement = measured(candidate)
            _require_same_answers(expected, measurement)
            if not getattr(options, feature, None):
                _require_no_slower(measurement, best)
            verdict.plan, best = candidate, measurement
        except TrialError as error:
            verdict.drop(FEATURES[feature], error)

    verdict.plan = replace(verdict.plan, jpeg=fastest.jpeg)
    return verdict


def _describe(measurement: Measurement) -> str:
    times = (f"{1000 * time:.2f} ms for a batch of {size}" for size, time in measurement.seconds)
    return ", ".join(times)


def _require_no_slower(candidate: Measurement, best: Measurement) -> None:
    def seconds_per_image(measurement: Measurement) -> float:
        return geometric_mean(time / size for size, time in measurement.seconds)

    slowdown = seconds_per_image(candidate) / seconds_per_image(best)
    if slowdown > _MAX_SLOWDOWN:
        raise TransientTrialError(f"it takes {slowdown:.2f} times as long")


def _require_same_answers(expected: Sequence[Instances], candidate: Measurement) -> None:
    if fault := _first_disagreement(expected, candidate):
        raise TrialError(fault)
    if not any(len(expected[image]) for image, _ in candidate.answers):
        raise TrialError("the model finds nothing in the trial's photos, so there is no proof")


def _first_disagreement(expected: Sequence[Instances], candidate: Measurement) -> str | None:
    faults = (disagreement(expected[image], found) for image, found in candidate.answers)
    return next(filter(None, faults), None)
