"""Position-sensitive pooling. A variant is a geometric rule; the rest is shared."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import (
    arithmetic_dtype,
    require_floats,
    require_one_device,
    require_positive,
    require_shape,
)


def ps_roi_pool(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    group_size: int | Sequence[int] | None = None,
) -> Tensor:
    """R-FCN's position-sensitive pooling (Dai et al., 2016), which torchvision's is not.

    Args:
        input: Score maps [N, D * group height * group width, H, W].
        boxes: [K, 5] rows of (image index, x1, y1, x2, y2), or one [L, 4] tensor an image.
            Corners are in image pixels, and x2 and y2 are the last pixels inside the box.
        output_size: Bins a box, as one number or (height, width).
        spatial_scale: Map cells an image pixel.
        group_size: The grid of score maps, if it differs from the grid of bins.

    Returns:
        [K, D, output height, output width]: the mean of the cells that each bin touches.
    """
    bins = _pair("output_size", output_size)
    groups = bins if group_size is None else _pair("group_size", group_size)
    pooled: Tensor = _ps_roi_pool(input, _as_rows(boxes), bins, spatial_scale, groups)
    return pooled


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Position-sensitive pooling by bilinear samples, as `torchvision.ops.ps_roi_align`.

    Args:
        input: Score maps [N, D * output height * output width, H, W].
        boxes: [K, 5] rows of (image index, x1, y1, x2, y2), or one [L, 4] tensor an image.
            Corners are continuous image coordinates: a box's width is x2 - x1.
        output_size: Bins a box, as one number or (height, width).
        spatial_scale: Map cells an image pixel.
        sampling_ratio: Samples a bin along each axis. 0 or less means about one a cell.

    Returns:
        [K, D, output height, output width].
    """
    bins = _pair("output_size", output_size)
    pooled: Tensor = _ps_roi_align(input, _as_rows(boxes), bins, spatial_scale, sampling_ratio)
    return pooled


def _pair(name: str, size: int | Sequence[int]) -> list[int]:
    pair = list(size) if isinstance(size, Sequence) else [size, size]
    if len(pair) != 2:
        raise ValueError(f"{name} must be one number or (height, width), not {size}")
    return pair


def _as_rows(boxes: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes
    if not boxes:
        raise ValueError("boxes must hold one tensor an image, but the list is empty")
    rows = []
    for image, corners in enumerate(boxes):
        require_shape(f"boxes[{image}]", corners, "L", 4)
        require_floats(boxes=corners)
        corners = corners.to(arithmetic_dtype(corners))
        rows.append(torch.nn.functional.pad(corners, (1, 0), value=image))
    return torch.cat(rows)


class _Variant(NamedTuple):
    bins: Sequence[int]
    groups: Sequence[int]
    rule: object


def _whole_cells(bins: Sequence[int], scale: float, groups: Sequence[int]) -> _Variant:
    require_positive(output_size=min(bins), spatial_scale=scale, group_size=min(groups))
    return _Variant(bins, groups, _native.kernels.WholeCells(scale))


def _aligned_samples(bins: Sequence[int], scale: float, samples: int) -> _Variant:
    require_positive(output_size=min(bins), spatial_scale=scale)
    if samples > (most := _native.kernels.MAX_SAMPLES):
        raise ValueError(f"sampling_ratio must be at most {most}, not {samples}")
    return _Variant(bins, bins, _native.kernels.AlignedSamples(scale, max(samples, 0)))


def _pooled_shape(maps: Tensor, boxes: Tensor, variant: _Variant) -> tuple[int, ...]:
    bins, groups, _ = variant
    require_shape("input", maps, "N", "C", "H", "W")
    require_shape("boxes", boxes, "K", 5)
    require_floats(input=maps, boxes=boxes)
    require_one_device(input=maps, boxes=boxes)
    if 0 in maps.shape[1:]:
        raise ValueError(f"input must have channels, rows and columns, not {list(maps.shape)}")
    if maps.shape[1] % (groups[0] * groups[1]):
        raise ValueError(
            f"input has {maps.shape[1]} channels, which is not a multiple of the "
            f"{groups[0]} x {groups[1]} score maps that each output channel needs"
        )
    return (boxes.shape[0], maps.shape[1] // (groups[0] * groups[1]), bins[0], bins[1])


def _is_channels_last(maps: Tensor) -> bool:
    return not maps.is_contiguous() and maps.is_contiguous(memory_format=torch.channels_last)


def _run(maps: Tensor, boxes: Tensor, pooled: Tensor, variant: _Variant, *, backward: bool) -> None:
    channels_last = _is_channels_last(maps)
    in_memory_order = maps.permute(0, 2, 3, 1) if channels_last else maps.contiguous()
    tensors = (in_memory_order, boxes.to(maps.dtype).contiguous(), pooled)
    settings = (variant.rule, variant.groups, channels_last, backward)
    _native.run("pool", *tensors, *settings)


def _define(name: str, setting: str, variant_of: Callable[..., _Variant]) -> Callable[..., Any]:
    """Registers `name` and `name_backward`. `setting` declares the variant's own argument."""

    def empty_pooled(maps: Tensor, boxes: Tensor, *settings: Any) -> Tensor:
        return maps.new_empty(_pooled_shape(maps, boxes, variant_of(*settings)))

    def forward(maps: Tensor, boxes: Tensor, *settings: Any) -> Tensor:
        dtype = arithmetic_dtype(maps)
        pooled = empty_pooled(maps, boxes, *settings).to(dtype)
        _run(maps.to(dtype), boxes, pooled, variant_of(*settings), backward=False)
        return pooled.to(maps.dtype)

    def empty_maps_grad(
        grad: Tensor, boxes: Tensor, shape: list[int], channels_last: bool, *settings: Any
    ) -> Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        maps = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)
        require_shape("grad", grad, *_pooled_shape(maps, boxes, variant_of(*settings)))
        return maps

    def backward(
        grad: Tensor, boxes: Tensor, shape: list[int], channels_last: bool, *settings: Any
    ) -> Tensor:
        exact = grad.to(arithmetic_dtype(grad)).contiguous()
        maps_grad = empty_maps_grad(exact, boxes, shape, channels_last, *settings)
        _run(maps_grad, boxes, exact, variant_of(*settings), backward=True)
        return maps_grad.to(grad.dtype)

    declared = f"int[2] output_size, float spatial_scale, {setting}"
    operator = _native.define(
        f"{name}(Tensor input, Tensor boxes, {declared}) -> Tensor", forward, empty_pooled
    )
    backward_operator = _native.define(
        f"{name}_backward(Tensor grad, Tensor boxes, SymInt[4] input_shape, bool channels_last, "
        f"{declared}) -> Tensor",
        backward,
        empty_maps_grad,
    )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        maps, boxes, *settings = inputs
        ctx.save_for_backward(boxes)
        ctx.arguments = (maps.shape, _is_channels_last(maps), *settings)

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return backward_operator(grad, *ctx.saved_tensors, *ctx.arguments), None, None, None, None

    # Pooling is linear, so the derivative of its backward pass is its forward pass.
    def remember_again(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, boxes, _, _, *ctx.settings = inputs
        ctx.save_for_backward(boxes)

    def differentiate_again(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return operator(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 6

    register = torch.library.register_autograd
    register(f"roiserve::{name}", differentiate, setup_context=remember)
    register(f"roiserve::{name}_backward", differentiate_again, setup_context=remember_again)
    return operator


_ps_roi_pool = _define("ps_roi_pool", "int[2] group_size", _whole_cells)
_ps_roi_align = _define("ps_roi_align", "int sampling_ratio", _aligned_samples)
