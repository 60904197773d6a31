"""A comparison over many images: its totals, its worst images, and whether the sides agree."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from roiserve.comparison.differences import Differences
from roiserve.comparison.matcher import Tolerance
from roiserve.comparison.outcomes import MISMATCHES, MatchStatus, Outcome, compare_predictions
from roiserve.comparison.predictions import Predictions

EXACT = Tolerance()
LOOSE = Tolerance(score=0.02, pixels=1, box_rtol=0.02, mask_iou=0.9, max_mismatch_rate=0.05)
"""For a side that has run in fp16 or TF32, as on a GPU."""
MAX_SHARE_OF_NEAR_TIES = 0.02
_TIES_ALWAYS_ALLOWED = 2  # one tie can leave an object alone on each side
_MAX_WORST_IMAGES = 20


@dataclass
class LargestDifferences:
    """Over the objects that both sides have. None means that there was nothing to compare."""

    score: float | None = None
    box_pixels: float | None = None
    mask_iou: float | None = None
    """The least."""
    keypoint_pixels: float | None = None

    def include(self, differences: Differences) -> None:
        self.score = max(self.score or 0, differences.score)
        self.box_pixels = max(self.box_pixels or 0, differences.box)
        if differences.mask:
            self.mask_iou = min(
                1.0 if self.mask_iou is None else self.mask_iou, differences.mask.iou
            )
        if differences.keypoints is not None:
            furthest = float(differences.keypoints[:, :2].max())
            self.keypoint_pixels = max(self.keypoint_pixels or 0, furthest)


class ImageOutcomes(NamedTuple):
    image: Path
    outcomes: list[Outcome]
    counts: Counter[MatchStatus]

    @property
    def severity(self) -> tuple[int, int]:
        return sum(self.counts[status] for status in MISMATCHES), self.counts[MatchStatus.NEAR_TIE]


class Comparison:
    """Adds up images as they come, and keeps the objects of only the worst ones."""

    def __init__(self, tolerance: Tolerance = EXACT, may_lack_extras: bool = False) -> None:
        """`may_lack_extras` excuses a found side without masks, as a recording may well be."""
        self.tolerance, self._may_lack_extras = tolerance, may_lack_extras
        self.only_expected, self.only_found = set[str](), set[str]()
        """The extras that one side gives and the other does not."""
        self.images = 0
        self.by_class = defaultdict[str, Counter[MatchStatus]](Counter)
        self.largest = LargestDifferences()
        self.worst: list[ImageOutcomes] = []
        self.unanswered: list[Path] = []
        """The images that only one side has an answer for."""

    def add(self, image: Path, expected: Predictions | None, found: Predictions | None) -> None:
        """None is a side that failed on the image. If both did, the image is left out."""
        if not (expected and found):
            if expected or found:
                self.unanswered.append(image)
            return
        self.images += 1
        if expected.detections and found.detections:
            self.only_expected |= expected.extras - found.extras
            self.only_found |= found.extras - expected.extras
        outcomes = compare_predictions(expected, found, self.tolerance)
        for outcome in outcomes:
            self.by_class[outcome.label][outcome.status] += 1
            if outcome.differences:
                self.largest.include(outcome.differences)
        result = ImageOutcomes(image, outcomes, Counter(outcome.status for outcome in outcomes))
        if any(result.severity):
            ranked = sorted([*self.worst, result], key=attrgetter("severity"), reverse=True)
            self.worst = ranked[:_MAX_WORST_IMAGES]

    @property
    def counts(self) -> Counter[MatchStatus]:
        return sum(self.by_class.values(), Counter())

    @property
    def objects(self) -> int:
        """Those that could be compared, which leaves out any at a threshold."""
        return self.counts.total() - self.counts[MatchStatus.AT_THRESHOLD]

    @property
    def has_too_many_ties(self) -> bool:
        """One moved box looks like a near tie. Many mean that the sides place boxes differently."""
        ties, matched = self.counts[MatchStatus.NEAR_TIE], self.counts[MatchStatus.MATCHED]
        share = MAX_SHARE_OF_NEAR_TIES + self.tolerance.max_mismatch_rate
        if ties > min(matched / 2, max(_TIES_ALWAYS_ALLOWED, share * self.objects)):
            return True
        # Each class has its own box regression, so a rare one can be wrong alone.
        return any(
            counts[MatchStatus.NEAR_TIE]
            > max(_TIES_ALWAYS_ALLOWED, counts[MatchStatus.MATCHED] / 2)
            for counts in self.by_class.values()
        )

    @property
    def has_lost_extras(self) -> bool:
        return bool(self.only_expected) and not self._may_lack_extras

    @property
    def differences(self) -> int:
        ties = self.counts[MatchStatus.NEAR_TIE] if self.has_too_many_ties else 0
        return ties + sum(self.counts[status] for status in MISMATCHES)

    @property
    def agrees(self) -> bool:
        """Two empty answers prove nothing, so they do not agree."""
        is_close = self.differences <= self.tolerance.max_mismatch_rate * self.objects
        return is_close and self.objects > 0 and not (self.unanswered or self.has_lost_extras)
