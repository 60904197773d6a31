"""Keeps an imported R-CNN in 8 bits from its trunk to its heads' last layers.

Between layers that are quantised one by one, each map is written as floats and quantised again.
Here neighbours agree on a range, and pass plain bytes. All the ranges come from the convolutions'
statistics, so any calibration will do.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from roiserve.models.backbones.fpn import FeaturePyramidNetwork
from roiserve.models.layers.conv import Conv
from roiserve.models.two_stage.box_heads.fpn_head import PyramidBoxHead
from roiserve.models.two_stage.fpn_rpn import PyramidProposalNetwork
from roiserve.models.two_stage.instance_heads.keypoints import KeypointHead
from roiserve.models.two_stage.instance_heads.masks import MaskHead, MaskPredictor
from roiserve.models.two_stage.pooling import Pooler
from roiserve.optimize.calibration import Calibration, Statistics, quantisable
from roiserve.optimize.int8 import Int8Conv, Quantiser
from roiserve.optimize.int8_linear import PooledInt8Linear, RowScaledInt8Linear
from roiserve_ops.serving import quantised


class _BytePooler(Pooler):
    def __init__(self, plain: Pooler, level_limits: Tensor, result_limits: Tensor) -> None:
        self.span, self.arguments = plain.span, plain.arguments
        self._of_levels, self._of_result = map(Quantiser.spanning, (level_limits, result_limits))

    def __call__(self, levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        return quantised.pyramid_roi_align(
            levels[self.span],
            rois,
            *self.arguments,
            of_levels=self._of_levels,
            of_result=self._of_result,
        )


class _EverySecondCell(nn.Module):
    """PyTorch's pooling takes no large maps of bytes."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps[:, :, ::2, ::2]


def level_limits(detector: nn.Module, calibration: Calibration) -> Tensor | None:
    """The range of the pyramid's bytes, or None if this detector's pyramid must give floats."""
    pyramid = detector.get_submodule("backbone.neck") if hasattr(detector, "proposals") else None
    if not isinstance(pyramid, FeaturePyramidNetwork) or not isinstance(pyramid.output[0], Conv):
        return None
    for head in detector.modules():
        if isinstance(head, PyramidBoxHead) and not (head.convolutions or head.hidden):
            return None
        if isinstance(head, KeypointHead) and not head.predictor.convolutions:
            return None
    return calibration["proposals.hidden.0"].input_limits


def quantise_from_pyramid(detector: nn.Module, calibration: Calibration) -> None:
    """Swaps the layers from the pyramid on, in place, if `level_limits` allows it."""
    if (limits := level_limits(detector, calibration)) is None:
        return
    seen = {conv: calibration[name] for name, conv in quantisable(detector).items()}
    proposer = cast(PyramidProposalNetwork, detector.proposals)
    level_means = calibration["proposals.hidden.0"].input_means
    _quantise_pyramid(
        cast(FeaturePyramidNetwork, detector.get_submodule("backbone.neck")), seen, limits
    )
    _quantise_proposer(proposer, seen)
    for head in list(detector.modules()):
        if isinstance(head, PyramidBoxHead):
            _quantise_box_head(head, seen, limits, level_means)
        elif isinstance(head, MaskHead):
            predictors = cast(Sequence[MaskPredictor], head.predictors)
            firsts = [_first_conv(one) for one in predictors]
            pooled = _widest([seen[conv].input_limits for conv in firsts])
            head.pool = _BytePooler(head.pool, limits, pooled)
            for predictor, first in zip(predictors, firsts, strict=True):
                seen[first] = seen[first]._replace(input_limits=pooled)
                _chain(predictor.convolutions, seen, ends_in_bytes=True)
            for predictor in predictors:
                _swap_rest(predictor, seen)
        elif isinstance(head, KeypointHead):
            pooled = seen[_first_conv(head.predictor)].input_limits
            head.pool = _BytePooler(head.pool, limits, pooled)
            _chain(head.predictor.convolutions, seen, ends_in_bytes=False)


_Seen = dict[Conv, Statistics]


def _quantise_pyramid(pyramid: FeaturePyramidNetwork, seen: _Seen, limits: Tensor) -> None:
    """The merged maps share one range, so that each can be added to the next as it is."""
    laterals, outputs = (cast(list[Conv], list(part)) for part in (pyramid.lateral, pyramid.output))
    merged = _widest([seen[conv].output_limits for conv in laterals])
    for index, (lateral, output) in enumerate(zip(laterals, outputs, strict=True)):
        ranges = seen[lateral]._replace(output_limits=merged)
        pyramid.lateral[index] = Int8Conv(lateral, ranges, gives_bytes=True)
        ranges = seen[output]._replace(input_limits=merged, output_limits=limits)
        pyramid.output[index] = Int8Conv(output, ranges, gives_bytes=True)
    pyramid.subsample = _EverySecondCell()


def _quantise_proposer(proposer: PyramidProposalNetwork, seen: _Seen) -> None:
    limits = seen[cast(Conv, proposer.hidden[-1])].output_limits
    _chain(proposer.hidden, seen, ends_in_bytes=True)
    for name in ("objectness", "deltas"):
        conv = cast(Conv, proposer.get_submodule(name))
        unknown_means = torch.zeros(conv.in_channels)
        proposer.set_submodule(name, Int8Conv(conv, Statistics(limits, limits, unknown_means)))


def _quantise_box_head(head: PyramidBoxHead, seen: _Seen, limits: Tensor, means: Tensor) -> None:
    pooled, last = limits, head.convolutions[-1] if head.convolutions else None
    if last is not None:
        pooled = seen[_first_conv(head)].input_limits
    head.pool = _BytePooler(head.pool, limits, pooled)
    takes_bytes = bool(head.hidden) and (last is None or isinstance(last, Conv))
    if takes_bytes:
        if isinstance(last, Conv):
            limits, means = seen[last].output_limits, torch.zeros(last.out_channels)
        head.flatten = nn.Identity()
        head.hidden[0] = PooledInt8Linear(cast(nn.Linear, head.hidden[0]), limits, means)
    for index in range(1, len(head.hidden)):
        linear = cast(nn.Linear, head.hidden[index])
        if linear.in_features % 2 == 0:  # weights are quantised in pairs
            head.hidden[index] = RowScaledInt8Linear(linear)
    _chain(head.convolutions, seen, ends_in_bytes=takes_bytes)


def _chain(stack: nn.Sequential, seen: _Seen, ends_in_bytes: bool) -> None:
    """Quantises convolutions in a row. Each one's output has the range of the next one's input."""
    for index, layer in enumerate(stack):
        if isinstance(layer, Conv):  # and not one with group normalisation, which needs floats
            gives_bytes = ends_in_bytes or index < len(stack) - 1
            stack[index] = Int8Conv(layer, seen[layer], gives_bytes)


def _swap_rest(module: nn.Module, seen: _Seen) -> None:
    for name, layer in list(module.named_modules()):
        if isinstance(layer, Conv) and layer in seen:
            module.set_submodule(name, Int8Conv(layer, seen[layer]))


def _first_conv(head: nn.Module) -> Conv:
    return next(layer for layer in head.modules() if isinstance(layer, Conv))


def _widest(limits: Sequence[Tensor]) -> Tensor:
    every = torch.cat(list(limits))
    return torch.stack([every.min(), every.max()])
