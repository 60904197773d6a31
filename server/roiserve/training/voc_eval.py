"""Average precision by the rule of Pascal VOC 2007 (Everingham et al., 2010, section 4.2)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roiserve.core.instances import Detection
from roiserve.training.datasets import LabelledImage
from roiserve_common.boxes import area, intersection_area, iou

_MIN_IOU = 0.5
_BOXES_AT_ONCE = 256  # a tiled image has thousands of boxes and of objects


class Match(NamedTuple):
    detection: Detection
    object_index: int | None
    """The object that it is the first to find. None makes it a false positive."""


@dataclass
class ClassMatches:
    """One class's objects, and whether each of its detections is a hit, over all images."""

    objects: int = 0
    scores: list[float] = field(default_factory=list)
    is_true_positive: list[bool] = field(default_factory=list)

    def ranked(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The scores from the best down, and the number of hits up to and including each."""
        order = np.argsort(np.negative(self.scores), kind="stable")
        return np.array(self.scores)[order], np.array(self.is_true_positive, np.int64)[
            order
        ].cumsum()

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
    by_class = match_by_class(images, answers)
    return {label: matches.average_precision() for label, matches in by_class.items()}


def match_by_class(
    images: Sequence[LabelledImage], answers: Iterable[Sequence[Detection]]
) -> dict[str, ClassMatches]:
    """Matches the detections of each class that the images hold."""
    by_class: dict[str, ClassMatches] = defaultdict(ClassMatches)
    for image, answer in zip(images, answers, strict=True):
        for label, ignored in zip(image.labels, image.ignored, strict=True):
            by_class[label].objects += not ignored
        for detection, object_index in match_detections(image, answer):
            by_class[detection.label].scores.append(detection.score)
            by_class[detection.label].is_true_positive.append(object_index is not None)
    return {label: by_class[label] for label in sorted(by_class) if by_class[label].objects}


def match_detections(image: LabelledImage, detections: Iterable[Detection]) -> Iterator[Match]:
    """Matches greedily, best score first. A box on a difficult object or in a crowd is left out."""
    ranked = sorted(detections, key=lambda detection: -detection.score)
    labels, taken = np.array(image.labels, dtype=str), set()
    for start in range(0, len(ranked), _BOXES_AT_ONCE):
        chunk = ranked[start : start + _BOXES_AT_ONCE]
        boxes = np.array([detection.box for detection in chunk], np.float32)[:, None]
        ious, shares = iou(boxes, image.boxes), intersection_area(boxes, image.boxes) / area(boxes)
        for detection, row, inside in zip(chunk, ious, shares, strict=True):
            is_of_class = labels == detection.label
            overlaps = np.where(is_of_class & ~image.crowd, row, 0)
            if overlaps.max(initial=0) < _MIN_IOU:
                if not (inside[is_of_class & image.crowd] >= _MIN_IOU).any():
                    yield Match(detection, None)
            elif not image.difficult[best := int(overlaps.argmax())]:
                yield Match(detection, None if best in taken else best)
                taken.add(best)
