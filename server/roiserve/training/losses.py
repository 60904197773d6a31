"""What R-FCN is asked to get right on one photo. Scores learn overlap, and boxes learn GIoU."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from roiserve.models.boxes import clipped, moved
from roiserve.models.proposals import AnchorScores
from roiserve.models.rfcn import PositionSensitiveHead
from roiserve.models.two_stage import TwoStageDetector
from roiserve.training.features import Example
from roiserve.training.overlap import generalised_iou, iou

_ANCHORS_AN_OBJECT = 10
_JITTERS_AN_OBJECT = 6
_BOX_WEIGHT = 2.0
# A region's target rises from background to its object's class between these overlaps.
_BACKGROUND_IOU, _OBJECT_IOU = 0.4, 0.7


def photo_loss(
    detector: TwoStageDetector, example: Example, classes: Tensor, random: torch.Generator
) -> Tensor:
    """`classes` is int64 [K], one for each of the example's boxes.

    The loss is a sum over objects, not a mean, so that one in a crowd counts as much as one alone.
    """
    features = detector.backbone.neck(example.features)
    anchor_scores = detector.proposals.score_anchors(features)
    proposals = detector.proposals.select(anchor_scores, example.size)
    # Early proposals are poor, so boxes near the truth join them.
    truth = example.boxes.repeat(_JITTERS_AN_OBJECT, 1)
    jittered = moved(truth, 0.15 * torch.randn(truth.shape, generator=random))
    regions = torch.cat([proposals.boxes[:, : int(proposals.counts)], jittered[None]], dim=1)
    head = cast(PositionSensitiveHead, detector.roi_head)
    return _proposal_loss(anchor_scores, example.boxes) + _region_loss(
        head, features, clipped(regions, example.size), example, classes
    )


def _best_match(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's greatest overlap, and with which object. Zeros where the photo has none."""
    overlaps = functional.pad(iou(boxes[:, None], truth), (0, 1))
    return overlaps.max(1)


def _proposal_loss(scores: AnchorScores, truth: Tensor) -> Tensor:
    """Each object trains its best few anchors, judged by where they start and where they land."""
    logits, boxes = scores.logits[0], moved(scores.anchors, scores.deltas[0])
    with torch.no_grad():
        landed = iou(truth[:, None], boxes)
        nearness = generalised_iou(truth[:, None], scores.anchors)
        chosen = (nearness + landed).topk(_ANCHORS_AN_OBJECT).indices
        quality = landed.gather(1, chosen).flatten()
        targets = torch.zeros_like(logits).scatter_reduce_(0, chosen.flatten(), quality, "amax")
    # The quality focal loss (Li et al., 2020).
    errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    objectness = (errors * (logits.sigmoid() - targets).square()).sum()
    placement = (1 - generalised_iou(boxes[chosen], truth[:, None])).sum()
    return (2 * objectness + _BOX_WEIGHT * placement) / _ANCHORS_AN_OBJECT


def _region_loss(
    head: PositionSensitiveHead,
    features: Tensor,
    regions: Tensor,
    example: Example,
    classes: Tensor,
) -> Tensor:
    refined = head.refine(features, regions)
    overlap, match = _best_match(regions[0], example.boxes)
    near = overlap > _BACKGROUND_IOU
    share = 1 / torch.bincount(match[near])[match[near]]
    placement = (share * (1 - generalised_iou(refined[0, near], example.boxes[match[near]]))).sum()

    refined = clipped(refined.detach(), example.size)
    log_probabilities = head.classify(features, refined)[0].log_softmax(-1)
    overlap, match = _best_match(refined[0], example.boxes)
    certainty = ((overlap - _BACKGROUND_IOU) / (_OBJECT_IOU - _BACKGROUND_IOU)).clamp(0, 1)
    of_class = log_probabilities.gather(1, functional.pad(classes + 1, (0, 1))[match, None])[:, 0]
    naming = -(certainty * of_class + (1 - certainty) * log_probabilities[:, 0]).sum()
    return naming / 16 + _BOX_WEIGHT * placement
