"""Runs the exact model on samples, and gathers all that candidates are scored against."""

import logging
from collections.abc import Sequence
from textwrap import shorten
from typing import NamedTuple

from roiserve.tuning.candidates import exact_candidate
from roiserve.tuning.ground_truth import (
    BOXES,
    GroundTruth,
    from_answers,
    from_labels,
    labelled_classes,
    trimmed_views,
)
from roiserve.tuning.loss import LossMeter, SampleTruth
from roiserve.tuning.runner import Runner
from roiserve.tuning.samples import Sample
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_MAX_LIST_LENGTH = 200


class Half(NamedTuple):
    """Some samples, ready to score answers on."""

    samples: Sequence[Sample]
    truths: Sequence[SampleTruth]
    meter: LossMeter


class Reference:
    """Labels judge the classes and outputs that they cover, and the exact model all the others."""

    def __init__(self, runner: Runner, all_samples: Sequence[Sample]) -> None:
        self._runner, self._classes = runner, set(runner.spec.labels)
        self._exact = runner.engine(exact_candidate(runner.spec))
        outputs = [BOXES, *(extra.name for extra in self._exact.extra_outputs)]
        self.labelled = {x: labelled_classes(all_samples, x) & self._classes for x in outputs}
        """The classes that labels judge, by output."""
        if unknown := sorted(labelled_classes(all_samples, BOXES) - self._classes):
            names = shorten(", ".join(map(repr, unknown)), _MAX_LIST_LENGTH)
            _log.warning("warning: the model has no class for these labels: %s", names)

    @property
    def description(self) -> str:
        if self._is_all_labelled:
            return "the labels"
        if self.labelled[BOXES]:
            return "the labels, and the model's own answers for what they lack"
        return "the model's own answers"

    @property
    def _is_all_labelled(self) -> bool:
        return all(classes == self._classes for classes in self.labelled.values())

    def measure(self, samples: Sequence[Sample]) -> Half:
        truths, answers = [], []
        for sample in track_progress(samples, len(samples), "Running the exact model"):
            answers.append(self._runner.predict(self._exact, sample))
            truths.append(self._truth(sample))
        return Half(samples, truths, LossMeter(truths, answers))

    def _truth(self, sample: Sample) -> SampleTruth:
        views = [] if self._is_all_labelled else trimmed_views(sample.size, self._exact.sizing)
        own_answers = [self._runner.predict(self._exact, sample, view) for view in views]
        truth: dict[str, list[GroundTruth]] = {}
        for output, labelled in self.labelled.items():
            truth[output] = [from_labels(sample, output, labelled)] if labelled else []
            if others := self._classes - labelled:
                truth[output] += [from_answers(answer, output, others) for answer in own_answers]
        return truth
