"""How many points of average precision a candidate loses beside the exact model."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roiserve.comparison.predictions import Predictions
from roiserve.tuning.average_precision import Floats, Matches, average_precisions
from roiserve.tuning.ground_truth import GroundTruth

SampleTruth = Mapping[str, Sequence[GroundTruth]]
"""One sample's objects, by output. A class may be in several entries, one for each view."""
SampleMatches = dict[str, Matches]
"""By output."""
_RESAMPLINGS = 50
_CLASS_BUDGETS = 2
_NOISE_OF_ONE_OBJECT = 30.0  # in points of its class's AP


class ClassLoss(NamedTuple):
    label: str
    objects: float
    points: float

    def is_within(self, budget: float) -> bool:
        """A class with few objects has a noisy AP, and is allowed for that."""
        noise = _NOISE_OF_ONE_OBJECT / math.sqrt(max(self.objects, 1))
        return self.points <= _CLASS_BUDGETS * budget + noise


class Loss(NamedTuple):
    """That of the output that loses most. Each class counts by its number of objects."""

    points: float
    standard_error: float
    """Over resampled photos."""
    classes: Sequence[ClassLoss] = ()
    """Each class's loss in each output."""

    def sacrificed(self, budget: float) -> list[str]:
        return sorted({loss.label for loss in self.classes if not loss.is_within(budget)})

    def is_within(self, budget: float) -> bool:
        return self.points <= budget and not self.sacrificed(budget)


class LossMeter:
    """Scores answers for a list of samples, beside the exact model's."""

    def __init__(self, truths: Sequence[SampleTruth], exact: Sequence[Predictions]) -> None:
        self._truths, count = truths, len(truths)
        drawn = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLINGS)
        self._weights = np.vstack([np.ones(count), drawn])  # the first is the samples as they are
        self._objects: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(count))
        for index, by_output in enumerate(truths):
            for output, entries in by_output.items():
                for det in (det for truth in entries for det in truth.objects):
                    self._objects[output, det.label][index] += 1
        self._exact_aps = self._aps([self.match(*pair) for pair in enumerate(exact)])

    def objects_by_class(self, output: str) -> dict[str, float]:
        """The objects of each class that has any, as a mean over its views."""
        entries = self._truths[0][output]
        return {
            label: float(counts.sum()) / sum(label in truth.classes for truth in entries)
            for (of_output, label), counts in self._objects.items()
            if of_output == output
        }

    def match(self, index: int, answer: Predictions) -> SampleMatches:
        """All that `loss` needs of the answer for one sample."""
        return {
            output: Matches.concatenate(
                [x.match(answer.detections, output, index) for x in entries]
            )
            for output, entries in self._truths[index].items()
        }

    def loss(self, matches: Sequence[SampleMatches]) -> Loss:
        """`matches` has an entry for each sample."""
        counts = {output: self.objects_by_class(output) for output in matches[0]}
        classes, by_output = [], defaultdict(list)
        for (output, label), aps in self._aps(matches).items():
            lost = self._exact_aps[output, label] - aps
            classes.append(ClassLoss(label, counts[output][label], float(lost[0])))
            by_output[output].append((lost, classes[-1].objects))
        means = []
        for rows in by_output.values():
            losses, objects = zip(*rows, strict=True)
            means.append(np.average(losses, axis=0, weights=objects))
        worst = max(means, key=lambda lost: lost[0])
        return Loss(float(worst[0]), float(worst[1:].std()), classes)

    def _aps(self, matches: Sequence[SampleMatches]) -> dict[tuple[str, str], Floats]:
        joined = {name: Matches.concatenate([x[name] for x in matches]) for name in matches[0]}
        return {
            (output, label): average_precisions(joined[output].ranked(label), counts, self._weights)
            for (output, label), counts in self._objects.items()
        }
