"""What a detector should get right on one image. Scores learn overlap, and boxes learn GIoU."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_area, box_iou, generalized_box_iou, generalized_box_iou_loss

from roiserve.core.instances import MASKS
from roiserve.models.backbones.single_level_neck import NeckMaps
from roiserve.models.layers.boxes import apply_deltas, boxes_to_rois, clip_boxes
from roiserve.models.two_stage.box_heads.base import RefineThenClassifyHead
from roiserve.models.two_stage.detector import TwoStageDetector, box_features
from roiserve.models.two_stage.instance_heads.light_masks import LightMaskHead
from roiserve.models.two_stage.rpn import RpnOutput, SingleLevelRpn

_ANCHORS_PER_OBJECT = 10
_JITTERS_PER_OBJECT = 6
_PROPOSALS, _PROPOSAL_IOU = 150, 0.7
_BOX_WEIGHT, _MASK_WEIGHT = 2.0, 4.0
_MASKS_PER_OBJECT, _MAX_MASKS = 2, 12
# A region's target rises from background to its object's class between these overlaps.
_BACKGROUND_IOU, _OBJECT_IOU = 0.4, 0.7


class Example(NamedTuple):
    """One view of an image. Boxes are in the view's pixels."""

    features: list[Tensor]
    size: Tensor
    """[1, 2]: the view's height and width."""
    boxes: Tensor
    """[K, 4]"""
    classes: Tensor
    """int64 [K]"""
    crowds: Tensor
    """[L, 4]: regions that are neither objects nor background."""
    masks: Mapping[int, Callable[[Tensor], Tensor]] = MappingProxyType({})
    """For each object whose mask is to be learnt, what gives its target inside a box [4]."""


def image_loss(detector: TwoStageDetector, example: Example, random: torch.Generator) -> Tensor:
    """A sum over objects, not a mean, so that one among many counts as much as one alone."""
    maps = detector.backbone.neck(example.features)
    features = box_features(maps)
    rpn = cast(SingleLevelRpn, detector.proposals)
    anchor_scores = rpn.score_anchors(features)
    proposals = rpn.select(anchor_scores, example.size, _PROPOSALS, _PROPOSAL_IOU)
    # Early proposals are poor, so boxes near the truth join them.
    truth = example.boxes.repeat(_JITTERS_PER_OBJECT, 1)
    jittered = apply_deltas(
        truth, 0.15 * torch.randn(truth.shape, generator=random).to(truth.device)
    )
    regions = torch.cat([proposals.boxes[:, : int(proposals.counts)], jittered[None]], dim=1)
    head = cast(RefineThenClassifyHead, detector.roi_head)
    loss = _rpn_loss(anchor_scores, example)
    loss = loss + _roi_loss(head, features, clip_boxes(regions, example.size), example)
    if example.masks:
        mask_head = cast(LightMaskHead, detector.get_submodule(MASKS))
        loss = loss + _mask_loss(mask_head, maps, example, random)
    return loss


def _best_match(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's greatest overlap, and with which object. Zeros where the image has none."""
    overlaps = functional.pad(box_iou(boxes, truth), (0, 1))
    return overlaps.max(1)


def _not_ignored(boxes: Tensor, targets: Tensor, crowds: Tensor) -> Tensor:
    """False for what would be background, but lies at least half in a crowd."""
    parts_inside = boxes[:, None].clamp(crowds[:, [0, 1, 0, 1]], crowds[:, [2, 3, 2, 3]])
    is_in_crowd: Tensor = (box_area(parts_inside) / box_area(boxes)[:, None] >= 0.5).any(1)
    return (targets > 0) | ~is_in_crowd


def _giou_loss(boxes: Tensor, truth: Tensor) -> Tensor:
    """One less the generalised IoU (Rezatofighi et al., 2019) of each box and its true one."""
    loss: Tensor = generalized_box_iou_loss(boxes, truth.expand_as(boxes))
    return loss


def _rpn_loss(scores: RpnOutput, example: Example) -> Tensor:
    """Each object trains its best few anchors, judged by where they start and where they land."""
    logits, truth = scores.logits[0], example.boxes
    boxes = apply_deltas(scores.anchors, scores.deltas[0])
    with torch.no_grad():
        box_ious = box_iou(truth, boxes)
        anchor_gious = generalized_box_iou(truth, scores.anchors)
        chosen = (anchor_gious + box_ious).topk(_ANCHORS_PER_OBJECT).indices
        quality = box_ious.gather(1, chosen).flatten()
        targets = torch.zeros_like(logits).scatter_reduce_(0, chosen.flatten(), quality, "amax")
        is_counted = _not_ignored(boxes, targets, example.crowds)
    # The quality focal loss (Li et al., 2020).
    errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    objectness = (is_counted * errors * (logits.sigmoid() - targets).square()).sum()
    box_loss = _giou_loss(boxes[chosen], truth[:, None]).sum()
    return (2 * objectness + _BOX_WEIGHT * box_loss) / _ANCHORS_PER_OBJECT


def _roi_loss(
    head: RefineThenClassifyHead, features: Tensor, regions: Tensor, example: Example
) -> Tensor:
    refined = head.refine(features, regions)
    overlap, match = _best_match(regions[0], example.boxes)
    positive = overlap > _BACKGROUND_IOU
    weights = 1 / torch.bincount(match[positive])[match[positive]]
    box_loss = (weights * _giou_loss(refined[0, positive], example.boxes[match[positive]])).sum()

    refined = clip_boxes(refined.detach(), example.size)
    log_probabilities = head.classify(features, refined)[0].log_softmax(-1)
    overlap, match = _best_match(refined[0], example.boxes)
    soft_label = ((overlap - _BACKGROUND_IOU) / (_OBJECT_IOU - _BACKGROUND_IOU)).clamp(0, 1)
    true_classes = functional.pad(example.classes + 1, (0, 1))[match, None]
    class_terms = log_probabilities.gather(1, true_classes)[:, 0]
    likelihoods = soft_label * class_terms + (1 - soft_label) * log_probabilities[:, 0]
    class_loss = -(likelihoods * _not_ignored(refined[0], soft_label, example.crowds)).sum()
    return class_loss / 16 + _BOX_WEIGHT * box_loss


def _mask_loss(
    head: LightMaskHead, maps: NeckMaps, example: Example, random: torch.Generator
) -> Tensor:
    """Cross-entropy inside boxes that are about as far off the truth as detections are."""
    candidates = torch.tensor(list(example.masks)).repeat(_MASKS_PER_OBJECT)
    objects = candidates[torch.randperm(len(candidates), generator=random)[:_MAX_MASKS]]
    truth = example.boxes[objects]
    jitter = 0.06 * torch.randn(truth.shape, generator=random).to(truth.device)
    boxes = clip_boxes(apply_deltas(truth, jitter)[None], example.size)

    pairs = zip(objects.tolist(), boxes[0].cpu(), strict=True)
    targets = torch.stack([example.masks[index](box) for index, box in pairs]).to(truth.device)
    logits = head.logits(maps, boxes_to_rois(boxes), example.classes[objects])
    errors = functional.binary_cross_entropy_with_logits(logits, targets)
    return _MASK_WEIGHT * len(example.masks) * errors
