"""Deformable convolution: our own kernel on a CPU, and torchvision's on CUDA and for gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import (
    Size,
    arithmetic_dtype,
    as_dtype,
    as_pair,
    dense,
    require_between,
    require_floats,
    require_one_device,
    require_shape,
)
from roiserve_ops._registration import define, no_derivative

_Pair = Sequence[int]
_MAX_GRID: int = _native.kernels.MAX_GRID


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = (1, 1),
    padding: Size = (0, 0),
    dilation: Size = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Deformable convolution, as `torchvision.ops.deform_conv2d`. A mask makes it version 2.

    Half precision is widened to float32, and only the result is rounded. A tap whose offset is
    not finite reads zero.

    Args:
        input: [N, C, H, W].
        offset: [N, offset groups * taps * 2, output height, output width], in cells, y before x.
            There is a tap for each of the kernel's rows and columns.
        weight: [outputs, C / groups, kernel height, kernel width].
        bias: [outputs].
        mask: [N, offset groups * taps, output height, output width]: a factor for each tap.

    Returns:
        [N, outputs, output height, output width], in the input's dtype, and channels-last if the
        input is.
    """
    if bias is None:
        bias = weight.new_zeros(weight.shape[:1])
    tensors = (input, offset, weight, bias, mask)
    pairs = (as_pair("stride", stride), as_pair("padding", padding), as_pair("dilation", dilation))
    needs_gradient = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )
    if needs_gradient and not torch.compiler.is_exporting():
        return _with_torchvision(*tensors, *pairs)
    output: Tensor = _deform_conv2d(*tensors, *pairs)
    return output


def _check(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
) -> None:
    require_shape("input", input, "N", "C", "H", "W")
    require_shape("weight", weight, "outputs", "C / groups", "rows", "columns")
    require_floats(input=input, offset=offset, weight=weight, bias=bias)
    require_one_device(input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    (images, channels, *cells), (outputs, group_channels, *kernel) = input.shape, weight.shape
    if channels == 0 or cells[0] == 0 or cells[1] == 0:
        raise ValueError(f"input must have channels, rows and columns, not {list(input.shape)}")
    if 0 in weight.shape or channels % group_channels or outputs % (channels // group_channels):
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but must divide the {channels} input "
            "channels, and its own outputs, into equal groups"
        )
    require_shape("bias", bias, outputs)

    sides = []
    for side, taps, step, pad, gap in zip(cells, kernel, stride, padding, dilation, strict=True):
        require_between(1, _MAX_GRID, stride=step, dilation=gap, **{"weight's kernel size": taps})
        require_between(0, _MAX_GRID, padding=pad)
        room = side + 2 * pad - gap * (taps - 1) - 1
        if room < 0:
            raise ValueError("input is smaller than the kernel, even with its padding")
        sides.append(room // step + 1)

    require_shape("offset", offset, images, "channels", *sides)
    moves, per_group = offset.shape[1], 2 * kernel[0] * kernel[1]
    if moves == 0 or moves % per_group or channels % (moves // per_group):
        raise ValueError(
            f"offset has {moves} channels, but needs {per_group} for each offset group, and the "
            f"groups must divide the {channels} input channels"
        )
    if mask is not None:
        require_floats(mask=mask)
        require_shape("mask", mask, images, moves // 2, *sides)


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1


def _layout_of(input: Tensor) -> torch.memory_format:
    return torch.channels_last if _has_channels_last(input) else torch.contiguous_format


def _fake(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, *pairs: _Pair
) -> Tensor:
    _check(input, offset, weight, bias, mask, *pairs)
    shape = (input.shape[0], weight.shape[0], *offset.shape[2:])
    layout = _layout_of(input)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)


def _convolve(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, *pairs: _Pair
) -> Tensor:
    if input.is_cuda or input.dtype == torch.float64:
        return _with_torchvision(input, offset, weight, bias, mask, *pairs)
    require_floats(input=input)
    widened = as_dtype(input, torch.float32)
    output = _fake(widened, offset, weight, bias, mask, *pairs)
    channels_last, weight_channels_last = _has_channels_last(widened), _has_channels_last(weight)
    _native.run(
        "deform_conv",
        dense(widened, torch.float32, channels_last),
        dense(offset, torch.float32, channels_last),
        dense(weight, torch.float32, weight_channels_last),
        dense(bias, torch.float32),
        None if mask is None else dense(mask, torch.float32, channels_last),
        channels_last,
        weight_channels_last,
        *pairs,
        output,
    )
    return as_dtype(output, input.dtype)


def _with_torchvision(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, *pairs: _Pair
) -> Tensor:
    from torchvision.ops import deform_conv2d as convolve

    _check(input, offset, weight, bias, mask, *pairs)
    # In half precision it would round each point, by up to a sixteenth of a cell on a wide map.
    dtype = arithmetic_dtype(input)
    output: Tensor = convolve(
        dense(input, dtype),
        dense(offset, dtype).nan_to_num(nan=torch.finfo(dtype).max),  # NaN passes its bounds check
        dense(weight, dtype),
        dense(bias, dtype),
        *pairs,
        mask=None if mask is None else dense(mask, dtype),
    )
    return output.to(input.dtype, memory_format=_layout_of(input))


_deform_conv2d = define(
    "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor bias, Tensor? mask, "
    "int[2] stride, int[2] padding, int[2] dilation) -> Tensor",
    _convolve,
    _fake,
    no_derivative("an exported deform_conv2d has no gradient; call roiserve_ops.deform_conv2d"),
)
