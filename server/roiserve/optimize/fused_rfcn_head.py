"""R-FCN's head on CUDA, where one kernel pools the score maps in place and takes the vote."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

import roiserve_ops
from roiserve.models.layers.boxes import boxes_to_rois
from roiserve.models.layers.conv import Conv
from roiserve.models.two_stage.box_heads.base import BINS, SAMPLING_RATIO, RefineThenClassifyHead
from roiserve.models.two_stage.box_heads.rfcn import (
    SAMPLES_PER_PART,
    DeformableHead,
    PositionSensitiveHead,
)
from roiserve_ops.serving.voting import CHANNEL_MULTIPLE, pool_and_vote


class FusedRfcnHead(RefineThenClassifyHead):
    """Gives a `PositionSensitiveHead`'s answers, and takes over its layers."""

    def __init__(self, head: PositionSensitiveHead) -> None:
        super().__init__(round(1 / head.scale))
        self._class_channels = head.class_maps.out_channels // BINS**2
        self.box_maps = _order_by_bin(head.box_maps)
        self.class_maps = _order_by_bin(head.class_maps)
        self.offset_maps = head.offset_maps if isinstance(head, DeformableHead) else None

    def deltas(self, features: Tensor, boxes: Tensor) -> Tensor:
        return self._vote(self.box_maps(features), boxes, channels=4)

    def classify(self, features: Tensor, boxes: Tensor) -> Tensor:
        offsets = None
        if self.offset_maps is not None:
            maps = self.offset_maps(features).float()
            offsets = roiserve_ops.ps_roi_align(
                maps, boxes_to_rois(boxes), BINS, self.scale, SAMPLING_RATIO
            )
        return self._vote(self.class_maps(features), boxes, self._class_channels, offsets)

    def _vote(
        self, maps: Tensor, boxes: Tensor, channels: int, offsets: Tensor | None = None
    ) -> Tensor:
        samples = SAMPLING_RATIO if offsets is None else SAMPLES_PER_PART
        votes = pool_and_vote(
            maps,
            boxes_to_rois(boxes),
            offsets,
            channels=channels,
            bins=BINS,
            scale=self.scale,
            samples=samples,
        )
        return torch.unflatten(votes, 0, boxes.shape[:2])


def _order_by_bin(conv: Conv) -> Conv:
    """Reorders the filters from [channels, bin] to [bin, padded channels], in place."""
    for parameter in (conv.weight, cast(Tensor, conv.bias)):
        by_channel = parameter.data.unflatten(0, (-1, BINS**2))
        channels_last = by_channel.movedim(0, -1)
        padded = functional.pad(channels_last, (0, -len(by_channel) % CHANNEL_MULTIPLE))
        parameter.data = padded.movedim(-1, 1).flatten(0, 1)
    conv.out_channels = len(conv.weight)
    return conv
