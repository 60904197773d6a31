"""What every pooling operator does around its kernel: checks, dtypes and layouts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import (
    arithmetic_dtype,
    require_between,
    require_floats,
    require_one_device,
    require_shape,
)


class Variant(NamedTuple):
    """What an operator's settings come to."""

    rule: object
    bins: Sequence[int]
    scales: Sequence[float]
    groups: Sequence[int] = (1, 1)
    min_cells: float = 0.0
    """In a pyramid, a box takes the coarsest level on which it spans this many."""


class Operands(NamedTuple):
    levels: Sequence[Tensor]
    boxes: Tensor
    offset: Tensor | None = None


def pooled_shape(operands: Operands, variant: Variant) -> tuple[int, ...]:
    """Raises an error that names the argument, if the operands do not fit."""
    levels, boxes, offset = operands
    for size in variant.bins:
        require_between(1, _native.kernels.MAX_GRID, output_size=size)
    for size in variant.groups:
        require_between(1, _native.kernels.MAX_GRID, group_size=size)
    if len(levels) != len(variant.scales):
        raise ValueError(
            f"inputs has {len(levels)} levels, but spatial_scales has {len(variant.scales)}"
        )
    names = [f"inputs[{i}]" for i in range(len(levels))] if variant.min_cells else ["input"]
    named = dict(zip(names, levels, strict=True))
    require_shape(names[0], levels[0], "N", "C", "H", "W")
    require_shape("boxes", boxes, "K", 5)
    require_floats(**named, boxes=boxes)
    require_one_device(**named, boxes=boxes, offset=offset)
    for name, maps in named.items():
        _check_level(name, maps, levels[0])

    channels, groups = levels[0].shape[1], variant.groups[0] * variant.groups[1]
    depth = channels // groups
    if channels % groups:
        raise ValueError(
            f"input has {channels} channels, which is not a multiple of the "
            f"{variant.groups[0]} x {variant.groups[1]} score maps that each output channel needs"
        )
    if offset is not None:
        _check_offset(offset, boxes.shape[0], depth)
    return (boxes.shape[0], depth, *variant.bins)


def _check_level(name: str, maps: Tensor, first: Tensor) -> None:
    require_shape(name, maps, *first.shape[:2], "H", "W")
    if maps.dtype != first.dtype:
        raise TypeError(f"{name} is {maps.dtype}, but inputs[0] is {first.dtype}")
    if 0 in maps.shape[1:]:
        raise ValueError(f"{name} must have channels, rows and columns, not {list(maps.shape)}")


def _check_offset(offset: Tensor, boxes: int, depth: int) -> None:
    require_shape("offset", offset, boxes, "2 * classes", "rows", "columns")
    require_floats(offset=offset)
    _, channels, *parts = offset.shape
    if channels == 0 or channels % 2 or depth % (channels // 2):
        raise ValueError(
            f"offset has {channels} channels, but needs 2 for each class, and the classes must "
            f"divide the {depth} output channels"
        )
    for size in parts:
        require_between(1, _native.kernels.MAX_GRID, **{"offset's part size": size})


def is_channels_last(levels: Sequence[Tensor]) -> bool:
    """The first level is the largest, so the others follow its layout."""
    first = levels[0]
    return not first.is_contiguous() and first.is_contiguous(memory_format=torch.channels_last)


def empty_levels(like: Tensor, shapes: Sequence[int], channels_last: bool) -> list[Tensor]:
    """`shapes` has four sizes for each level."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return [
        torch.empty(shapes[i : i + 4], dtype=like.dtype, device=like.device, memory_format=layout)
        for i in range(0, len(shapes), 4)
    ]


def pool(operands: Operands, variant: Variant, argmax: Tensor | None = None) -> Tensor:
    """The result is never in half precision."""
    shape = pooled_shape(operands, variant)
    pooled = operands.levels[0].new_empty(shape, dtype=arithmetic_dtype(operands.levels[0]))
    _run("pool", operands, variant, pooled, argmax)
    return pooled


def pool_backward(
    operands: Operands, variant: Variant, grad: Tensor, argmax: Tensor | None = None
) -> None:
    """Overwrites the levels, which `empty_levels` made like `grad`, in float32 or float64."""
    _run("pool_backward", operands, variant, grad.contiguous(), argmax)


def _run(
    kernel: str, operands: Operands, variant: Variant, pooled: Tensor, argmax: Tensor | None
) -> None:
    levels, boxes, offset = operands
    # Checked here, since in a fake it would bound a dynamic size.
    if max(maps.shape[2] * maps.shape[3] for maps in levels) >= 2**31:
        raise ValueError("input must have fewer than 2**31 cells in a map")
    channels_last = is_channels_last(levels)

    def exact(tensor: Tensor) -> Tensor:
        return tensor.to(pooled.dtype).contiguous()

    _native.run(
        kernel,
        pooled,
        tuple(exact(maps.permute(0, 2, 3, 1) if channels_last else maps) for maps in levels),
        channels_last,
        exact(boxes),
        None if offset is None else exact(offset),
        None if argmax is None else argmax.contiguous(),
        _native.kernels.Variant(variant.rule, variant.groups, variant.scales, variant.min_cells),
    )
