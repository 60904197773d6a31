"""Non-maximum suppression, the last stage in finding a model's boxes."""

from typing import NamedTuple

from torch import Tensor, nn

import roiserve_ops
from roiserve.models.detector import Detections
from roiserve.models.layers.boxes import clip_boxes, is_large_enough
from roiserve.spec import ImportedSpec, Thresholds
from roiserve.spec.imported import SoftNmsSpec

# The sources suppress all that pass `min_score`. At 0.05, a proposal has at most 20 of those.
_MAX_IMPORTED_CANDIDATES = 20_000
_NO_SUPPRESSION = 1.0


class Candidates(NamedTuple):
    """M scored boxes for each image, in any order."""

    boxes: Tensor
    """float32 [N, M, 4]"""
    scores: Tensor
    """float32 [N, M]. Zero for one that is not to be kept."""
    labels: Tensor
    """int64 [N, M]"""


class NonMaxSuppression(nn.Module):
    """Keeps the best candidates, with NMS or Soft-NMS inside each class."""

    def __init__(
        self,
        thresholds: Thresholds,
        candidates: int,
        min_side: float = 0,
        min_candidate_score: float | None = None,
        soft: SoftNmsSpec | None = None,
    ) -> None:
        """The best `candidates` take part. Boxes under `min_side` are dropped after the cap."""
        super().__init__()
        self.thresholds, self.candidates, self.min_side = thresholds, candidates, min_side
        self.min_candidate_score, self.soft = min_candidate_score or thresholds.min_score, soft

    @classmethod
    def from_spec(cls, spec: ImportedSpec) -> "NonMaxSuppression":
        return cls(
            spec.thresholds,
            _MAX_IMPORTED_CANDIDATES,
            spec.conventions.min_side_after_nms,
            spec.min_candidate_score,
            spec.soft_nms,
        )

    def forward(self, candidates: Candidates, clip_to: Tensor | None = None) -> Detections:
        """`clip_to` has the images' sizes [N, 2], if the boxes are not yet clipped."""
        kept = _with_labels(self._suppress(candidates), candidates.labels)
        if clip_to is not None:
            kept = kept._replace(boxes=clip_boxes(kept.boxes, clip_to))
        if self.min_side:
            scores = kept.scores * is_large_enough(kept.boxes, self.min_side)
            return rescore(kept, scores, self.thresholds.min_score)
        return kept

    def _suppress(self, candidates: Candidates) -> roiserve_ops.Selected:
        if self.soft:
            return roiserve_ops.soft_select_boxes(
                *candidates,
                iou_threshold=self.thresholds.iou_threshold,
                sigma=self.soft.sigma,
                pre_nms_top_n=self.candidates,
                post_nms_top_n=self.thresholds.max_boxes,
                min_score=self.min_candidate_score,
                min_decayed_score=self.thresholds.min_score,
            )
        return roiserve_ops.select_boxes(
            *candidates,
            iou_threshold=self.thresholds.iou_threshold,
            pre_nms_top_n=self.candidates,
            post_nms_top_n=self.thresholds.max_boxes,
            min_score=self.min_candidate_score,
        )


def rescore(kept: Detections, scores: Tensor, min_score: float) -> Detections:
    """The same objects under new scores [N, K], best first, without those below `min_score`."""
    rows = scores.shape[1]
    in_order = roiserve_ops.select_boxes(
        kept.boxes,
        scores,
        kept.labels,
        iou_threshold=_NO_SUPPRESSION,
        pre_nms_top_n=rows,
        post_nms_top_n=rows,
        min_score=min_score,
    )
    return _with_labels(in_order, kept.labels)


def _with_labels(kept: roiserve_ops.Selected, labels: Tensor) -> Detections:
    kept_labels = labels.gather(1, kept.indices.clamp(min=0))
    return Detections(kept.boxes, kept.scores, kept_labels, kept.counts)
