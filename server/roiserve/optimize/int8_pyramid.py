"""Keeps an imported R-CNN in 8 bits from its trunk to its heads' last layers.

Between layers that are quantised one by one, each map is written as floats and quantised again.
Here neighbours agree on a range, and pass plain bytes. All the ranges come from the convolutions'
statistics, so any calibration will do.
"""

from collections.abc import Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from roiserve.models.backbones.fpn import FeaturePyramidNetwork
from roiserve.models.layers.conv import Conv
from roiserve.models.two_stage.box_heads.fpn_head import PyramidBoxHead
from roiserve.models.two_stage.box_heads.res5 import Res5BoxHead
from roiserve.models.two_stage.fpn_rpn import PyramidRpn
from roiserve.models.two_stage.instance_heads.keypoints import KeypointHead
from roiserve.models.two_stage.instance_heads.masks import MaskHead, MaskPredictor
from roiserve.models.two_stage.mask_scoring import MaskScoring
from roiserve.models.two_stage.pooling import DeformablePooler, Pooler
from roiserve.optimize.calibration import (
    ActivationStatistics,
    Calibration,
    quantisable_convolutions,
)
from roiserve.optimize.int8 import Int8Conv, QuantParams
from roiserve.optimize.int8_linear import DynamicInt8Linear, PooledInt8Linear
from roiserve_ops.serving import quantised

_Part = TypeVar("_Part", bound=nn.Module)
_StatisticsByLayer = dict[Conv, ActivationStatistics]


class _QuantisedPooler(Pooler):
    def __init__(self, plain: Pooler, fpn_activation_range: Tensor, result_limits: Tensor) -> None:
        self.levels, self.arguments = plain.levels, plain.arguments
        self._input_qparams, self._output_qparams = map(
            QuantParams.from_range, (fpn_activation_range, result_limits)
        )

    def __call__(self, levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        return quantised.pyramid_roi_align(
            levels[self.levels],
            rois,
            *self.arguments,
            input_qparams=self._input_qparams,
            output_qparams=self._output_qparams,
        )


class _StridedSubsample(nn.Module):
    """PyTorch's pooling takes no large maps of bytes."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps[:, :, ::2, ::2]


def fpn_activation_range(detector: nn.Module, calibration: Calibration) -> Tensor | None:
    """The range of the pyramid's bytes, or None if this detector's pyramid must give floats."""
    pyramid = _find(detector, FeaturePyramidNetwork)
    if pyramid is None or not _can_quantise_output(pyramid) or not _find(detector, PyramidRpn):
        return None
    float_layers = quantisable_convolutions(detector).keys() - calibration.keys()
    if not all(name.startswith("backbone.trunk.") for name in float_layers):
        return None
    for head in detector.modules():
        if isinstance(head, Res5BoxHead | DeformablePooler | MaskScoring):
            return None
        if isinstance(head, PyramidBoxHead) and not (head.convolutions or head.hidden):
            return None
        if isinstance(head, KeypointHead) and not head.predictor.convolutions:
            return None
    statistics = _by_layer(detector, calibration)
    # The RPN may not read every level.
    of_levels = [statistics[cast(Conv, conv)].output_limits for conv in pyramid.output]
    return _union_range([_level_statistics(detector, statistics).input_limits, *of_levels])


def quantise_fpn_and_heads(detector: nn.Module, calibration: Calibration) -> None:
    """Swaps the layers from the pyramid on, in place, if `fpn_activation_range` allows it."""
    if (limits := fpn_activation_range(detector, calibration)) is None:
        return
    statistics = _by_layer(detector, calibration)
    level_means = _level_statistics(detector, statistics).input_means
    for part in list(detector.modules()):
        if isinstance(part, FeaturePyramidNetwork):
            _quantise_pyramid(part, statistics, limits)
        elif isinstance(part, PyramidRpn):
            _quantise_rpn(part, statistics, limits)
        elif isinstance(part, PyramidBoxHead):
            _quantise_box_head(part, statistics, limits, level_means)
        elif isinstance(part, MaskHead):
            _quantise_mask_head(part, statistics, limits)
        elif isinstance(part, KeypointHead):
            pooled = statistics[_first_conv(part.predictor)].input_limits
            part.pool = _QuantisedPooler(part.pool, limits, pooled)
            _quantise_stack(part.predictor.convolutions, statistics, ends_in_bytes=False)


def _can_quantise_output(pyramid: FeaturePyramidNetwork) -> bool:
    is_plain = type(pyramid) is FeaturePyramidNetwork and pyramid.extra_levels.source == "subsample"
    return is_plain and isinstance(pyramid.output[0], Conv)


def _find(detector: nn.Module, kind: type[_Part]) -> _Part | None:
    return next((part for part in detector.modules() if isinstance(part, kind)), None)


def _by_layer(detector: nn.Module, calibration: Calibration) -> _StatisticsByLayer:
    layers = quantisable_convolutions(detector)
    return {conv: calibration[name] for name, conv in layers.items() if name in calibration}


def _level_statistics(detector: nn.Module, statistics: _StatisticsByLayer) -> ActivationStatistics:
    """Those of the RPN's first convolution, whose input is the pyramid."""
    return statistics[_first_conv(cast(PyramidRpn, _find(detector, PyramidRpn)))]


def _quantise_pyramid(
    pyramid: FeaturePyramidNetwork, statistics: _StatisticsByLayer, limits: Tensor
) -> None:
    """The merged maps share one range, so that each can be added to the next as it is."""
    laterals, outputs = (cast(list[Conv], list(part)) for part in (pyramid.lateral, pyramid.output))
    merged = _union_range([statistics[conv].output_limits for conv in laterals])
    for index, (lateral, output) in enumerate(zip(laterals, outputs, strict=True)):
        ranges = statistics[lateral]._replace(output_limits=merged)
        pyramid.lateral[index] = Int8Conv(lateral, ranges, quantised_output=True)
        ranges = statistics[output]._replace(input_limits=merged, output_limits=limits)
        pyramid.output[index] = Int8Conv(output, ranges, quantised_output=True)
    pyramid.extra = nn.ModuleList(_StridedSubsample() for _ in pyramid.extra)


def _quantise_rpn(rpn: PyramidRpn, statistics: _StatisticsByLayer, level_limits: Tensor) -> None:
    first = _first_conv(rpn)
    statistics[first] = statistics[first]._replace(input_limits=level_limits)
    limits = statistics[cast(Conv, rpn.hidden[-1])].output_limits
    _quantise_stack(rpn.hidden, statistics, ends_in_bytes=True)
    for name in ("objectness", "deltas"):
        conv = cast(Conv, rpn.get_submodule(name))
        unknown_means = torch.zeros(conv.in_channels)
        rpn.set_submodule(name, Int8Conv(conv, ActivationStatistics(limits, limits, unknown_means)))


def _quantise_box_head(
    head: PyramidBoxHead, statistics: _StatisticsByLayer, limits: Tensor, means: Tensor
) -> None:
    pooled, last = limits, head.convolutions[-1] if head.convolutions else None
    if last is not None:
        pooled = statistics[_first_conv(head)].input_limits
    head.pool = _QuantisedPooler(cast(Pooler, head.pool), limits, pooled)
    takes_bytes = bool(head.hidden) and (last is None or isinstance(last, Conv))
    if takes_bytes:
        if isinstance(last, Conv):
            limits, means = statistics[last].output_limits, torch.zeros(last.out_channels)
        head.flatten = nn.Identity()
        head.hidden[0] = PooledInt8Linear(cast(nn.Linear, head.hidden[0]), limits, means)
    for index in range(1, len(head.hidden)):
        linear = cast(nn.Linear, head.hidden[index])
        if linear.in_features % 2 == 0:  # weights are quantised in pairs
            head.hidden[index] = DynamicInt8Linear(linear)
    _quantise_stack(head.convolutions, statistics, ends_in_bytes=takes_bytes)


def _quantise_mask_head(head: MaskHead, statistics: _StatisticsByLayer, limits: Tensor) -> None:
    predictors = cast(Sequence[MaskPredictor], head.predictors)
    first_convs = [_first_conv(predictor) for predictor in predictors]
    pooled = _union_range([statistics[conv].input_limits for conv in first_convs])
    head.pool = _QuantisedPooler(head.pool, limits, pooled)
    for predictor, first in zip(predictors, first_convs, strict=True):
        statistics[first] = statistics[first]._replace(input_limits=pooled)
        _quantise_stack(predictor.convolutions, statistics, ends_in_bytes=True)
        predictor.set_submodule(
            "upsample", Int8Conv(predictor.upsample, statistics[predictor.upsample])
        )


def _quantise_stack(
    stack: nn.Sequential, statistics: _StatisticsByLayer, ends_in_bytes: bool
) -> None:
    """Quantises convolutions in a row. Each one's output has the range of the next one's input."""
    for index, layer in enumerate(stack):
        if isinstance(layer, Conv):  # and not one with group normalisation, which needs floats
            quantised_output = ends_in_bytes or index < len(stack) - 1
            stack[index] = Int8Conv(layer, statistics[layer], quantised_output)


def _first_conv(head: nn.Module) -> Conv:
    return next(layer for layer in head.modules() if isinstance(layer, Conv))


def _union_range(limits: Sequence[Tensor]) -> Tensor:
    every = torch.cat(list(limits))
    return torch.stack([every.min(), every.max()])
