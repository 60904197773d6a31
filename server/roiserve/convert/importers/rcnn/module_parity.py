"""Compares a live model's parts with their imports, on random input.

Dilation, or another activation, leaves no trace in the weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN, RetinaNet

from roiserve.convert.importers.rcnn.assembly.assemble import ImportedModel
from roiserve.core.errors import ModelError
from roiserve.models.layers.anchors import flatten_by_anchor
from roiserve.spec import RcnnSpec, RetinaNetSpec

_TOLERANCE = 1e-3


@torch.no_grad()
def has_same_pyramid(model: FasterRCNN | RetinaNet, imported: ImportedModel) -> bool:
    channels = len(model.transform.image_mean)
    pixels = _random(1, channels, 64, 416)  # so that a Swin's last stage has several windows
    theirs = model.backbone(pixels)
    theirs = [theirs] if isinstance(theirs, Tensor) else theirs.values()
    ours = imported.detector.get_submodule("backbone")(pixels.expand(-1, 3, -1, -1))
    return len(ours) == len(theirs) and all(map(_are_close, ours, theirs))


@torch.no_grad()
def require_same_heads(
    model: FasterRCNN | RetinaNet, imported: ImportedModel, rows: Sequence[int]
) -> None:
    """`rows` has each label's place among the model's classes."""
    spec, detector = imported
    if isinstance(spec, RetinaNetSpec):
        outputs = _retinanet_outputs(model, spec, detector, rows)
    else:
        outputs = _rcnn_outputs(model, spec, detector, 1 + rows[0])
    for head, ours, theirs in outputs:
        if not _are_close(ours, theirs):
            raise ModelError(f"its {head} has the usual weights, but computes something else")


def _retinanet_outputs(
    model: RetinaNet, spec: RetinaNetSpec, detector: Any, rows: Sequence[int]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    level, head = _random(2, spec.backbone.channels, 9, 9), detector.head
    theirs = model.head([level])
    logits = flatten_by_anchor(head.logits(head.class_tower(level)), len(rows))
    yield "classification head", logits, theirs["cls_logits"][..., list(rows)]
    deltas = flatten_by_anchor(head.deltas(head.box_tower(level)), 4)
    yield (
        "regression head",
        deltas * torch.tensor(model.box_coder.weights),
        theirs["bbox_regression"],
    )


def _rcnn_outputs(
    model: FasterRCNN, spec: RcnnSpec, detector: Any, first_class: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each head's name, with an output of ours and of theirs. One label stands for all."""
    heads = model.roi_heads

    def features(bins: int) -> Tensor:
        return _random(2, spec.backbone.channels, bins, bins)

    level, rpn = features(9), detector.proposals
    yield "proposal head", rpn.objectness(rpn.hidden(level)), model.rpn.head([level])[0][0]

    pooled = features(spec.roi_head.bins)
    logits, deltas = detector.roi_head.predict(detector.roi_head.hidden_layers(pooled)[None])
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
