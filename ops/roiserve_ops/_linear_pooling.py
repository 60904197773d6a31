"""The operators whose result is a weighted sum of cells. Each is a rule; the rest is shared."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import (
    arithmetic_dtype,
    as_dtype,
    require_between,
    require_floats,
    require_one_device,
    require_positive,
    require_shape,
)
from roiserve_ops._pooling_kernel import (
    Operands,
    Variant,
    empty_levels,
    is_channels_last,
    pool,
    pool_backward,
    pooled_shape,
)
from roiserve_ops._registration import Derivative, define, no_derivative

_Pair = Sequence[int]
_ONCE_ONLY = "offset has no second derivative"


def _even_samples(samples: int, aligned: bool) -> object:
    require_between(-(2**31), _native.kernels.MAX_SAMPLES, sampling_ratio=samples)
    return _native.kernels.EvenSamples(samples, bool(aligned))


def _roi_align(bins: _Pair, scale: float, samples: int, aligned: bool) -> Variant:
    require_positive(spatial_scale=scale)
    return Variant(_even_samples(samples, aligned), bins, [scale])


def _pyramid_roi_align(
    bins: _Pair, scales: Sequence[float], samples: int, aligned: bool, side: float, level: int
) -> Variant:
    require_between(1, _native.kernels.MAX_LEVELS, **{"the number of spatial_scales": len(scales)})
    if not all(0 < coarser < finer for finer, coarser in pairwise([2**31, *scales])):
        raise ValueError(f"spatial_scales must be above 0, and fall: finest first, not {scales}")
    require_positive(canonical_scale=side)
    require_between(0, 30, canonical_level=level)
    return Variant(_even_samples(samples, aligned), bins, scales, min_cells=side / 2**level)


def _roi_align_grid(bins: _Pair, scale: float, average: bool) -> Variant:
    require_positive(spatial_scale=scale)
    if not average and min(bins) < 2:
        raise ValueError("output_size is too small: the grid needs a point on each edge of a box")
    return Variant(_native.kernels.GridPoints(2 if average else 1), bins, [scale])


def _ps_roi_pool(bins: _Pair, scale: float, groups: _Pair) -> Variant:
    require_positive(spatial_scale=scale)
    return Variant(_native.kernels.WholeCells(), bins, [scale], groups)


def _ps_roi_align(bins: _Pair, scale: float, samples: int) -> Variant:
    return _roi_align(bins, scale, samples, aligned=True)._replace(groups=bins)


def _deform_ps_roi_pool(
    bins: _Pair, scale: float, groups: _Pair, samples: int, trans_std: float, by: str = "NEITHER"
) -> Variant:
    require_positive(spatial_scale=scale)
    require_between(1, _native.kernels.MAX_SAMPLES, samples_per_part=samples)
    if not math.isfinite(trans_std):
        raise ValueError(f"trans_std must be finite, not {trans_std}")
    rule = _native.kernels.ShiftedSamples(samples, trans_std, _native.kernels.Axis[by])
    return Variant(rule, bins, [scale], groups)


class _Linear:
    """Registers an operator, its backward operator, and the derivatives of both."""

    def __init__(
        self, name: str, tensors: str, settings: str, variant_of: Callable[..., Variant]
    ) -> None:
        self._variant_of = variant_of
        self._tensor_count = tensors.count("Tensor")
        self._pyramid = "[]" in tensors
        self.forward = define(
            f"{name}({tensors}, {settings}) -> Tensor",
            self._pool,
            self._fake,
            Derivative(self._differentiate, self._remember),
        )
        self._backward = define(
            f"{name}_backward(Tensor grad, Tensor boxes, Tensor? offset, SymInt[] shapes, "
            f"bool channels_last, {settings}) -> Tensor[]",
            self._pool_backward,
            self._fake_backward,
            Derivative(self._differentiate_backward, self._remember_backward),
        )

    def _split(self, arguments: Sequence[Any]) -> tuple[Operands, Sequence[Any]]:
        maps, *others = arguments[: self._tensor_count]
        return Operands(maps if self._pyramid else [maps], *others), arguments[self._tensor_count :]

    def _fake(self, *arguments: Any) -> Tensor:
        operands, settings = self._split(arguments)
        shape = pooled_shape(operands, self._variant_of(*settings))
        return operands.levels[0].new_empty(shape)

    def _pool(self, *arguments: Any) -> Tensor:
        operands, settings = self._split(arguments)
        return as_dtype(pool(operands, self._variant_of(*settings)), operands.levels[0].dtype)

    def _fake_backward(self, grad: Tensor, *arguments: Any) -> list[Tensor]:
        boxes, offset, shapes, channels_last, *settings = arguments
        require_floats(grad=grad)
        require_one_device(grad=grad, boxes=boxes)
        levels = empty_levels(grad, shapes, channels_last)
        shape = pooled_shape(Operands(levels, boxes, offset), self._variant_of(*settings))
        require_shape("grad", grad, *shape)
        return levels

    def _pool_backward(self, grad: Tensor, *arguments: Any) -> list[Tensor]:
        boxes, offset, _, _, *settings = arguments
        exact = as_dtype(grad, arithmetic_dtype(grad))
        levels = self._fake_backward(exact, *arguments)
        pool_backward(Operands(levels, boxes, offset), self._variant_of(*settings), exact)
        return [as_dtype(maps, grad.dtype) for maps in levels]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        (levels, boxes, offset), ctx.settings = self._split(inputs)
        moves = offset is not None and offset.requires_grad
        ctx.save_for_backward(boxes, offset, levels[0] if moves else None)
        ctx.layout = ([size for maps in levels for size in maps.shape], is_channels_last(levels))

    def _differentiate(self, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        boxes, offset, maps = ctx.saved_tensors
        grads: list[Any] = [None] * (self._tensor_count + len(ctx.settings))
        if ctx.needs_input_grad[0]:
            levels = self._backward(grad, boxes, offset, *ctx.layout, *ctx.settings)
            grads[0] = levels if self._pyramid else levels[0]
        if maps is not None:
            if self._pyramid:
                raise RuntimeError("deform_pyramid_roi_align's offset has no gradient; detach it")
            grads[2] = _offset_grad(grad, maps, boxes, offset, *ctx.settings)
        return tuple(grads)

    def _remember_backward(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _, boxes, offset, _, _, *ctx.settings = inputs
        ctx.save_for_backward(boxes, offset)

    def _differentiate_backward(self, ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        """Pooling is linear, so the derivative of its backward pass is its forward pass."""
        if ctx.needs_input_grad[2]:
            raise RuntimeError(_ONCE_ONLY)
        tensors = (grads if self._pyramid else grads[0], *ctx.saved_tensors)
        pooled = self.forward(*tensors[: self._tensor_count], *ctx.settings)
        return pooled, *[None] * (4 + len(ctx.settings))


def _offset_grad(
    grad: Tensor, maps: Tensor, boxes: Tensor, offset: Tensor, *settings: Any
) -> Tensor:
    by_bin = _offset_grad_by_bin(grad, maps, boxes, offset, *settings)
    for axis in (2, 3):
        bins, parts = by_bin.shape[axis], offset.shape[axis]
        part_of_bin = torch.arange(bins, device=offset.device) * parts // bins
        sums = by_bin.new_zeros(*by_bin.shape[:axis], parts, *by_bin.shape[axis + 1 :])
        by_bin = sums.index_add(axis, part_of_bin, by_bin)
    offset_grad: Tensor = by_bin.to(offset.dtype)
    return offset_grad


def _fake_offset_grad(
    grad: Tensor, maps: Tensor, boxes: Tensor, offset: Tensor, bins: _Pair, *_: Any
) -> Tensor:
    return maps.new_empty((*offset.shape[:2], *bins), dtype=arithmetic_dtype(maps))


def _pool_offset_grad(
    grad: Tensor, maps: Tensor, boxes: Tensor, offset: Tensor, *settings: Any
) -> Tensor:
    """A pooled value's derivative by its offset is a pooling too, with slopes for weights."""
    bins, scale, groups, samples, trans_std = settings
    unrounded = as_dtype(maps, arithmetic_dtype(maps))
    by_axis = []
    for axis in "XY":
        slopes = pool(
            Operands([unrounded], boxes, offset),
            _deform_ps_roi_pool(bins, scale, groups, samples, trans_std, axis),
        )
        by_channel = slopes.mul_(grad).unflatten(1, (offset.shape[1] // 2, -1))
        by_axis.append(by_channel.sum(2))
    return torch.stack(by_axis, dim=2).flatten(1, 2)


_TENSORS = "Tensor input, Tensor boxes"
_LEVELS = "Tensor[] inputs, Tensor boxes"
_GRID = "int[2] output_size, float spatial_scale"
_SAMPLING = "int sampling_ratio, bool aligned"
_PYRAMID = (
    f"int[2] output_size, float[] spatial_scales, {_SAMPLING}, "
    "float canonical_scale, int canonical_level"
)
_DEFORMING = f"{_GRID}, int[2] group_size, int samples_per_part, float trans_std"

roi_align = _Linear("roi_align", _TENSORS, f"{_GRID}, {_SAMPLING}", _roi_align).forward
pyramid_roi_align = _Linear("pyramid_roi_align", _LEVELS, _PYRAMID, _pyramid_roi_align).forward
deform_pyramid_roi_align = _Linear(
    "deform_pyramid_roi_align", f"{_LEVELS}, Tensor offset", _PYRAMID, _pyramid_roi_align
).forward
roi_align_grid = _Linear(
    "roi_align_grid", _TENSORS, f"{_GRID}, bool average", _roi_align_grid
).forward
ps_roi_pool = _Linear("ps_roi_pool", _TENSORS, f"{_GRID}, int[2] group_size", _ps_roi_pool).forward
ps_roi_align = _Linear(
    "ps_roi_align", _TENSORS, f"{_GRID}, int sampling_ratio", _ps_roi_align
).forward
deform_ps_roi_pool = _Linear(
    "deform_ps_roi_pool", f"{_TENSORS}, Tensor? offset", _DEFORMING, _deform_ps_roi_pool
).forward
_offset_grad_by_bin = define(
    f"deform_ps_roi_pool_offset_backward(Tensor grad, {_TENSORS}, Tensor offset, {_DEFORMING})"
    " -> Tensor",
    _pool_offset_grad,
    _fake_offset_grad,
    no_derivative(_ONCE_ONLY),
)
