"""What one side of a comparison found in one image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from roiserve.core.images import Size
from roiserve.core.instances import KEYPOINTS, MASKS, Instances
from roiserve.core.masks import encode_masks
from roiserve.spec import ModelSpec
from roiserve_client import Box, Detection, Keypoint, Mask

UNUSED = ""
"""The label of a source's class that has no name, such as the gaps in COCO's ids."""


class Predictions(NamedTuple):
    """One side's objects in one image, and the limits that it applied to them."""

    detections: Sequence[Detection]
    min_score: float
    max_boxes: int

    @classmethod
    def from_instances(cls, instances: Instances, size: Size, spec: ModelSpec) -> "Predictions":
        """An engine's result, for an upright image of this size."""
        masks: list[Mask | None] = [None] * len(instances)
        if spec.mask_rule and MASKS in instances.extras:
            encoded = encode_masks(instances.extras[MASKS], instances.boxes, size, spec.mask_rule)
            masks = [Mask(size, counts) for counts in encoded]
        points: list[tuple[Keypoint, ...] | None] = [None] * len(instances)
        if KEYPOINTS in instances.extras:
            points = [
                tuple(map(Keypoint._make, row)) for row in instances.extras[KEYPOINTS].tolist()
            ]
        detections = [
            Detection(det.label, det.score, Box(*det.box), mask=mask, keypoints=keypoints)
            for det, mask, keypoints in zip(instances, masks, points, strict=True)
        ]
        return cls(detections, spec.thresholds.min_score, spec.thresholds.max_boxes)

    @classmethod
    def with_extras_for_best(
        cls, count: int, instances: Instances, size: Size, spec: ModelSpec
    ) -> "Predictions":
        """As `from_instances`, for a result whose later rows' masks and keypoints were skipped."""
        best = cls.from_instances(instances[:count], size, spec)
        others = cls.from_instances(replace(instances[count:], extras={}), size, spec)
        return best._replace(detections=[*best.detections, *others.detections])

    def above(self, min_score: float) -> "Predictions":
        """The answer that a higher threshold would have given."""
        kept = [det for det in self.detections if det.score >= min_score]
        return Predictions(kept, max(min_score, self.min_score), self.max_boxes)

    @property
    def extras(self) -> set[str]:
        """What its objects have beside boxes."""
        first = self.detections[0] if self.detections else None
        has = {MASKS: first and first.mask, KEYPOINTS: first and first.keypoints}
        return {name for name, value in has.items() if value}
