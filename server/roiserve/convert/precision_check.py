"""Measures how far a lower precision moves a model's answers, and whether that may be served."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch

from roiserve.comparison.differences import Differences
from roiserve.comparison.matcher import Tolerance
from roiserve.comparison.outcomes import MatchStatus, compare_predictions
from roiserve.comparison.predictions import Predictions
from roiserve.core.images import DecodedImage, RowLimit
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import optimize_for_cpu
from roiserve.optimize.calibration import Calibration
from roiserve.store.folder import Model
from roiserve_common.progress import track_progress

_ROWS_WITH_MASKS = 8
TOP_INSTANCES_LIMIT = RowLimit(min_score=0.0, max_rows=_ROWS_WITH_MASKS)
"""Runs the instance heads on every image, but on few objects."""
_CONFIDENT_SCORE, _OBJECTS_TO_COMPARE, _MIN_OBJECTS = 0.3, 50, 10
_TOLERANCE = Tolerance(score=0, score_rtol=0.25, pixels=2, box_rtol=0.15, mask_iou=0.7)
_MIN_SHARE_KEPT, _MAX_SHARE_OF_TIES = 0.9, 0.1


class Drift(NamedTuple):
    """What a lower precision does to the confident objects."""

    objects: int
    kept: int
    """Those that it still finds, in about the same place and with about the same score."""
    differences: Sequence[Differences]

    @property
    def is_acceptable(self) -> bool:
        return self.objects >= _MIN_OBJECTS and self.kept >= _MIN_SHARE_KEPT * self.objects

    def __str__(self) -> str:
        if self.objects < _MIN_OBJECTS:
            return f"the model finds too few objects in these images to tell ({self.objects})"
        parts = [f"{self.kept} of {self.objects} objects stay"]
        if self.differences:
            scores, boxes = (
                [gap.score for gap in self.differences],
                [gap.box for gap in self.differences],
            )
            parts.append(f"scores move by {median(scores):.3f} (at most {max(scores):.3f})")
            parts.append(f"boxes by {median(boxes):.1f} pixels (at most {max(boxes):.1f})")
        if masks := [gap.mask.iou for gap in self.differences if gap.mask]:
            parts.append(f"masks keep an IoU of {median(masks):.3f} (at least {min(masks):.3f})")
        return ", ".join(parts)


@torch.inference_mode()
def predict_in_precision(
    precision: str, model: Model, ranges: Calibration, images: Sequence[DecodedImage]
) -> list[Predictions]:
    """What a CPU would serve for each image."""
    detector = copy.deepcopy(model.detector)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    optimize_for_cpu(detector, dtype, ranges if precision == "int8" else None)
    collator = Collator(model.spec.preprocessing, torch.device("cpu"), dtype)
    answers = []
    for image in track_progress(images, len(images), f"Running in {precision}"):
        batch = collator([replace(image, row_limit=TOP_INSTANCES_LIMIT)], limit_rows=True)
        (found,) = detector(batch).instances([image], model.spec.labels)
        answers.append(
            Predictions.with_extras_for_best(_ROWS_WITH_MASKS, found, image.original, model.spec)
        )
    return answers


def measure_drift(exact: Sequence[Predictions], rounded: Sequence[Predictions]) -> Drift:
    """Compares the objects that score 0.3 or more, or the best 50 if there are fewer of those."""
    scores = sorted((x.score for answer in exact for x in answer.detections), reverse=True)
    min_score = min([_CONFIDENT_SCORE, *scores[:_OBJECTS_TO_COMPARE]])
    outcomes = [
        outcome
        for a, b in zip(exact, rounded, strict=True)
        for outcome in compare_predictions(a.above(min_score), b.above(min_score), _TOLERANCE)
        if outcome.status is not MatchStatus.AT_THRESHOLD
    ]
    counts = Counter(outcome.status for outcome in outcomes)
    # A box that has simply moved looks like a near tie, so only a few of those are believed.
    ties = min(counts[MatchStatus.NEAR_TIE], int(_MAX_SHARE_OF_TIES * len(outcomes)))
    differences = [outcome.differences for outcome in outcomes if outcome.differences]
    return Drift(len(outcomes), counts[MatchStatus.MATCHED] + ties, differences)
