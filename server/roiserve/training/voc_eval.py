"""Average precision by the rule of Pascal VOC 2007 (Everingham et al., 2010, section 4.2)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from roiserve.core.instances import Detection
from roiserve.training.datasets import LabelledImage
from roiserve.training.overlap import iou, share_inside

_MIN_IOU = 0.5
_BOXES_AT_ONCE = 256  # a tiled image has thousands of boxes and of objects


class Verdict(NamedTuple):
    detection: Detection
    match: int | None
    """The object that it is the first to find. None makes it a false positive."""


@dataclass
class ClassMatches:
    """One class's objects, and the verdicts on its detections, over all images."""

    objects: int = 0
    scores: list[float] = field(default_factory=list)
    are_hits: list[bool] = field(default_factory=list)

    def ranked(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The scores from the best down, and the number of hits up to and including each."""
        order = np.argsort(np.negative(self.scores), kind="stable")
        return np.array(self.scores)[order], np.array(self.are_hits, np.int64)[order].cumsum()

    def average_precision(self) -> float:
        """The 11-point AP, from 0 to 100."""
        _, hits = self.ranked()
        precision = hits / np.arange(1, len(hits) + 1)
        best = [
            precision[10 * hits >= tenths * self.objects].max(initial=0) for tenths in range(11)
        ]
        return 100 * float(np.mean(best))


def average_precisions(
    images: Sequence[LabelledImage], answers: Iterable[Sequence[Detection]]
) -> dict[str, float]:
    """The 11-point AP, from 0 to 100, of each class that the images hold."""
    return {
        label: one.average_precision() for label, one in match_by_class(images, answers).items()
    }


def match_by_class(
    images: Sequence[LabelledImage], answers: Iterable[Sequence[Detection]]
) -> dict[str, ClassMatches]:
    """Judges every detection of each class that the images hold."""
    tallies: dict[str, ClassMatches] = defaultdict(ClassMatches)
    for image, answer in zip(images, answers, strict=True):
        for label, ignored in zip(image.labels, image.difficult | image.crowd, strict=True):
            tallies[label].objects += not ignored
        for found, match in judge(image, answer):
            tallies[found.label].scores.append(found.score)
            tallies[found.label].are_hits.append(match is not None)
    return {label: tallies[label] for label in sorted(tallies) if tallies[label].objects}


def judge(image: LabelledImage, answer: Iterable[Detection]) -> Iterator[Verdict]:
    """The verdicts, best score first. A box on a difficult object or in a crowd gets none."""
    ranked = sorted(answer, key=lambda found: -found.score)
    labels, truth = np.array(image.labels, dtype=str), torch.from_numpy(image.boxes)
    taken = set()
    for start in range(0, len(ranked), _BOXES_AT_ONCE):
        some = ranked[start : start + _BOXES_AT_ONCE]
        boxes = torch.tensor([found.box for found in some]).view(-1, 1, 4)
        ious, shares = iou(boxes, truth).numpy(), share_inside(boxes, truth).numpy()
        for found, row, inside in zip(some, ious, shares, strict=True):
            is_of_class = labels == found.label
            overlaps = np.where(is_of_class & ~image.crowd, row, 0)
            if overlaps.max(initial=0) < _MIN_IOU:
                if not (inside[is_of_class & image.crowd] >= _MIN_IOU).any():
                    yield Verdict(found, None)
            elif not image.difficult[best := int(overlaps.argmax())]:
                yield Verdict(found, None if best in taken else best)
                taken.add(best)
