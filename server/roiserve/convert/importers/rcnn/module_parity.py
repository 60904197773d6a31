"""Compares a live model's parts with their imports, on random input.

Dilation, or another activation, leaves no trace in the weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN

from roiserve.convert.importers.rcnn.assembly.assemble import ImportedModel
from roiserve.core.errors import ModelError

_TOLERANCE = 1e-3


@torch.no_grad()
def has_same_pyramid(model: FasterRCNN, imported: ImportedModel) -> bool:
    channels = len(model.transform.image_mean)
    pixels = _random(1, channels, 64, 96)
    theirs = model.backbone(pixels)
    ours = imported.detector.backbone(pixels.expand(-1, 3, -1, -1))
    return len(ours) == len(theirs) and all(map(_are_close, ours, theirs.values()))


@torch.no_grad()
def require_same_heads(model: FasterRCNN, imported: ImportedModel, rows: Sequence[int]) -> None:
    """`rows` has each label's place among the model's classes."""
    for head, ours, theirs in _outputs(model, imported, 1 + rows[0]):
        if not _are_close(ours, theirs):
            raise ModelError(f"its {head} has the usual weights, but computes something else")


def _outputs(
    model: FasterRCNN, imported: ImportedModel, first_class: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each head's name, with an output of ours and of theirs. One label stands for all."""
    spec, heads = imported.spec, model.roi_heads
    detector: Any = imported.detector

    def features(bins: int) -> Tensor:
        return _random(2, spec.backbone.channels, bins, bins)

    level, rpn = features(9), detector.proposals
    yield "proposal head", rpn.objectness(rpn.hidden(level)), model.rpn.head([level])[0][0]

    pooled = features(spec.roi_head.bins)
    logits, deltas = detector.roi_head.predict(pooled, images=1)
    their_logits, their_deltas = heads.box_predictor(heads.box_head(pooled))
    yield "box head", logits[0, :, :2], their_logits[:, [0, first_class]]
    yield "box head", deltas[0, :, 0], their_deltas.unflatten(1, (-1, 4))[:, first_class]

    if spec.mask_head:
        pooled = features(spec.mask_head.bins)
        ours = detector.masks.predictors[0](pooled, torch.zeros(2, dtype=torch.int64))
        yield "mask head", ours, heads.mask_predictor(heads.mask_head(pooled))[:, first_class]
    if spec.keypoint_head:
        pooled = features(spec.keypoint_head.bins)
        theirs = heads.keypoint_predictor(heads.keypoint_head(pooled))
        yield "keypoint head", detector.keypoints.predictor(pooled), theirs


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())
