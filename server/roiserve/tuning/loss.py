"""How many points of average precision a candidate loses beside the exact model."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roiserve.comparison.predictions import Predictions
from roiserve.tuning.average_precision import Floats, Matches, average_precisions
from roiserve.tuning.ground_truth import BOXES, GroundTruth
from roiserve_common.thresholds import DEFAULT_MIN_SCORE

SampleTruth = Mapping[str, Sequence[GroundTruth]]
"""One sample's objects, by output. A class may be in several entries, one for each view."""
SampleMatches = dict[str, Matches]
"""By output."""
_RESAMPLINGS = 50
FEW_OBJECTS = 10
"""A class with fewer has an AP that is mostly noise."""
_NOISE_OF_ONE_OBJECT = 30.0  # in points


class ClassLoss(NamedTuple):
    """What one class loses of its AP in one output, or of its recall at the default score."""

    label: str
    objects: float
    exact: float
    """The exact model's figure, from 0 to 100."""
    points: float

    def is_within(self, budget: float) -> bool:
        """A class with few objects is allowed more, for noise, but never half of all it has."""
        noise = _NOISE_OF_ONE_OBJECT / math.sqrt(max(self.objects, 1))
        return self.points <= min(2 * budget + noise, budget + self.exact / 2)


class Loss(NamedTuple):
    """That of the output that loses most, by the worse of its means over objects and classes."""

    points: float
    standard_error: float
    """Over resampled photos."""
    classes: Sequence[ClassLoss] = ()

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
        matches = _join([self.match(*pair) for pair in enumerate(exact)])
        self._exact_aps, self._exact_recalls = self._aps(matches), self._recalls(matches)

    @property
    def exact_box_ap(self) -> float:
        """As a mean over the objects."""
        counts = self.objects_by_class(BOXES)
        aps = [self._exact_aps[BOXES, label][0] for label in counts]
        return float(np.average(aps, weights=list(counts.values())))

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

    def loss(self, by_sample: Sequence[SampleMatches]) -> Loss:
        matches = _join(by_sample)
        aps, classes, means = self._aps(matches), [], []
        for output in matches:
            counts = self.objects_by_class(output)
            lost = {x: self._exact_aps[output, x] - aps[output, x] for x in counts}
            for label, objects in counts.items():
                exact = float(self._exact_aps[output, label][0])
                classes.append(ClassLoss(label, objects, exact, float(lost[label][0])))
            if counts:
                means.append(np.average(list(lost.values()), axis=0, weights=list(counts.values())))
            if common := [lost[label] for label in counts if counts[label] >= FEW_OBJECTS]:
                means.append(np.mean(common, axis=0))
        # AP sees only the scores' order, but a request cuts them off.
        counts = self.objects_by_class(BOXES)
        for label, recall in self._recalls(matches).items():
            exact = self._exact_recalls[label]
            classes.append(ClassLoss(label, counts[label], exact, exact - recall))
        worst = max(means, key=lambda lost: lost[0])
        return Loss(float(worst[0]), float(worst[1:].std()), classes)

    def _aps(self, matches: SampleMatches) -> dict[tuple[str, str], Floats]:
        return {
            (output, label): average_precisions(
                matches[output].ranked(label), counts, self._weights
            )
            for (output, label), counts in self._objects.items()
        }

    def _recalls(self, matches: SampleMatches) -> dict[str, float]:
        """The share of each class that a default request finds at an IoU of 0.5, from 0 to 100."""
        boxes = matches[BOXES]
        found = Counter(boxes.labels[boxes.is_hit[0] & (boxes.scores >= DEFAULT_MIN_SCORE)])
        return {
            label: 100 * found[label] / float(counts.sum())
            for (output, label), counts in self._objects.items()
            if output == BOXES
        }


def _join(by_sample: Sequence[SampleMatches]) -> SampleMatches:
    return {output: Matches.concatenate([x[output] for x in by_sample]) for output in by_sample[0]}
