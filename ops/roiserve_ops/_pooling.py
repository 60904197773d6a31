"""The pooling functions.

All take maps [N, C, H, W] and `boxes`: [K, 5] rows of (image index, x1, y1, x2, y2) in image
pixels, or one [L, 4] tensor an image. `spatial_scale` is map cells an image pixel, and
`output_size` is bins a box, as one number or (height, width). Results are contiguous, in the maps'
dtype. Boxes get no gradient.
"""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from roiserve_ops import _linear_pooling as linear
from roiserve_ops import _max_pooling as maximum
from roiserve_ops._checks import (
    Size,
    arithmetic_dtype,
    as_pair,
    require_floats,
    require_one_device,
    require_shape,
)
from roiserve_ops._registration import is_exporting

Boxes = Tensor | Sequence[Tensor]


@overload
def roi_pool(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = ...,
    *,
    return_argmax: Literal[False] = ...,
) -> Tensor: ...
@overload
def roi_pool(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = ...,
    *,
    return_argmax: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def roi_pool(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    *,
    return_argmax: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Fast R-CNN's max pooling with Caffe's rounding, as `torchvision.ops.roi_pool`.

    Returns:
        [K, C, output height, output width]. With `return_argmax`, also an int32 tensor of that
        shape: the y * W + x that each value came from, or -1 for an empty bin.
    """
    arguments = (input, _as_rows(boxes), as_pair("output_size", output_size), spatial_scale)
    needs_argmax = torch.is_grad_enabled() and torch.is_tensor(input) and input.requires_grad
    if return_argmax or (needs_argmax and not is_exporting()):
        pooled, argmax = maximum.roi_pool_with_argmax(*arguments)
        return (pooled, argmax) if return_argmax else pooled
    values: Tensor = maximum.roi_pool(*arguments)
    return values


def roi_pool_backward(
    grad: Tensor,
    boxes: Boxes,
    argmax: Tensor,
    input_shape: Sequence[int],
    *,
    add_to: Tensor | None = None,
) -> Tensor:
    """The gradient of `roi_pool`'s input, from a stored argmax. Indices off the map are ignored.

    Args:
        grad: [K, C, output height, output width].
        argmax: int32, of the same shape.
        input_shape: N, C, H and W.
        add_to: A gradient of that shape, to add into in place and return.
    """
    if len(input_shape) != 4 or min(input_shape) < 0:
        raise ValueError(f"input_shape must be (N, C, H, W), not {tuple(input_shape)}")
    tensors = (_as_rows(boxes), argmax, list(input_shape))
    if add_to is None:
        maps_grad: Tensor = maximum.roi_pool_backward(grad.detach(), *tensors, False)
        return maps_grad
    require_shape("add_to", add_to, *input_shape)
    require_floats(grad=grad, add_to=add_to)
    require_one_device(grad=grad, add_to=add_to)
    unrounded = grad.detach().to(arithmetic_dtype(grad))
    return add_to.add_(maximum.roi_pool_backward(unrounded, *tensors, add_to.stride(1) == 1))


def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Mask R-CNN's pooling by bilinear samples, as `torchvision.ops.roi_align`.

    Args:
        sampling_ratio: Samples a bin along each axis. 0 or less means about one a cell.
        aligned: Whether a cell's value lies at its centre, as in Detectron2, or at its corner.

    Returns:
        [K, C, output height, output width].
    """
    bins = as_pair("output_size", output_size)
    pooled: Tensor = linear.roi_align(
        input, _as_rows(boxes), bins, spatial_scale, sampling_ratio, aligned
    )
    return pooled


def pyramid_roi_align(
    inputs: Sequence[Tensor],
    boxes: Boxes,
    output_size: Size,
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    """`roi_align` on the level that suits each box, as `torchvision.ops.MultiScaleRoIAlign`.

    Args:
        inputs: Up to 8 levels [N, C, H, W], finest first.
        spatial_scales: One for each level.
        canonical_scale: A square of this side is the smallest box that belongs to...
        canonical_level: ...the level whose scale is 2 ** -canonical_level.

    Returns:
        [K, C, output height, output width], in the order of the boxes.
    """
    if isinstance(inputs, Tensor):
        raise TypeError("inputs must be a sequence of tensors, one for each level")
    pooled: Tensor = linear.pyramid_roi_align(
        list(inputs),
        _as_rows(boxes),
        as_pair("output_size", output_size),
        list(spatial_scales),
        sampling_ratio,
        aligned,
        canonical_scale,
        canonical_level,
    )
    return pooled


def deform_pyramid_roi_align(
    inputs: Sequence[Tensor],
    boxes: Boxes,
    offset: Tensor,
    output_size: Size,
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = True,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    """`pyramid_roi_align` with bins that move: mmcv's `deform_roi_pool`, on each box's own level.

    Args:
        offset: [K, 2, output height, output width]: each bin's move in x and then in y, as a share
            of its box's width and height. That is mmcv's offset times its gamma. It gets no
            gradient.
        aligned: mmcv's pooling is always aligned.

    Returns:
        [K, C, output height, output width], in the order of the boxes.
    """
    if isinstance(inputs, Tensor):
        raise TypeError("inputs must be a sequence of tensors, one for each level")
    rows, bins = _as_rows(boxes), as_pair("output_size", output_size)
    require_shape("offset", offset, "K", 2, *bins)
    pooled: Tensor = linear.deform_pyramid_roi_align(
        list(inputs),
        rows,
        offset,
        bins,
        list(spatial_scales),
        sampling_ratio,
        aligned,
        canonical_scale,
        canonical_level,
    )
    return pooled


def roi_align_grid(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    pool: Literal["avg", "max"] | None = None,
) -> Tensor:
    """The align of the first PyTorch Faster R-CNNs: a bilinear point a bin, from edge to edge.

    Args:
        pool: Samples one more row and column, and reduces each 2 by 2 window of points.

    Returns:
        [K, C, output height, output width].
    """
    if pool not in (None, "avg", "max"):
        raise ValueError(f"pool must be None, 'avg' or 'max', not {pool!r}")
    height, width = as_pair("output_size", output_size)
    rows = _as_rows(boxes)
    if pool != "max":
        pooled: Tensor = linear.roi_align_grid(
            input, rows, [height, width], spatial_scale, pool == "avg"
        )
        return pooled
    require_floats(input=input)
    unrounded = input.to(arithmetic_dtype(input))  # rounded points would tie, and move the argmax
    points = linear.roi_align_grid(unrounded, rows, [height + 1, width + 1], spatial_scale, False)
    # Caffe's P bins over P + 1 cells are exactly those windows. Each box's points are an image.
    index = torch.arange(rows.shape[0], device=rows.device, dtype=torch.float32)
    whole = [index, *(torch.full_like(index, edge) for edge in (0, 0, width, height))]
    return roi_pool(points, torch.stack(whole, dim=1), (height, width)).to(input.dtype)


def ps_roi_pool(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    group_size: Size | None = None,
) -> Tensor:
    """R-FCN's position-sensitive pooling (Dai et al., 2016), which torchvision's is not.

    Args:
        input: Score maps [N, D * group height * group width, H, W].
        boxes: x2 and y2 are the last pixels inside a box.
        group_size: The grid of score maps, if it differs from the grid of bins.

    Returns:
        [K, D, output height, output width]: the mean of the cells that each bin touches.
    """
    bins = as_pair("output_size", output_size)
    groups = bins if group_size is None else as_pair("group_size", group_size)
    pooled: Tensor = linear.ps_roi_pool(input, _as_rows(boxes), bins, spatial_scale, groups)
    return pooled


def ps_roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Position-sensitive pooling by bilinear samples, as `torchvision.ops.ps_roi_align`.

    Args:
        input: Score maps [N, D * output height * output width, H, W].
        sampling_ratio: Samples a bin along each axis. 0 or less means about one a cell.

    Returns:
        [K, D, output height, output width].
    """
    bins = as_pair("output_size", output_size)
    pooled: Tensor = linear.ps_roi_align(
        input, _as_rows(boxes), bins, spatial_scale, sampling_ratio
    )
    return pooled


def deform_ps_roi_pool(
    input: Tensor,
    boxes: Boxes,
    offset: Tensor | None,
    output_size: Size,
    spatial_scale: float = 1.0,
    group_size: Size | None = None,
    samples_per_part: int = 4,
    trans_std: float = 0.1,
) -> Tensor:
    """Deformable position-sensitive pooling (Dai et al., 2017), as in MXNet.

    Args:
        input: Score maps [N, D * group height * group width, H, W].
        boxes: x2 and y2 are the last pixels inside a box.
        offset: [K, 2 * classes, part height, part width]: x and then y for each class, where the
            classes share out the D channels equally. None moves nothing.
        group_size: As in `ps_roi_pool`. 1 gives plain deformable ROI pooling.
        samples_per_part: Samples a bin along each axis.
        trans_std: An offset of 1 moves a bin by this share of the box's side.

    Returns:
        [K, D, output height, output width].
    """
    bins = as_pair("output_size", output_size)
    groups = bins if group_size is None else as_pair("group_size", group_size)
    pooled: Tensor = linear.deform_ps_roi_pool(
        input, _as_rows(boxes), offset, bins, spatial_scale, groups, samples_per_part, trans_std
    )
    return pooled


def _as_rows(boxes: Boxes) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes.detach() if boxes.requires_grad else boxes
    if not isinstance(boxes, Sequence) or not all(isinstance(one, Tensor) for one in boxes):
        raise TypeError("boxes must be a tensor, or a sequence of one tensor an image")
    if not boxes:
        raise ValueError("boxes must hold one tensor an image, but the list is empty")
    rows = []
    for image, corners in enumerate(boxes):
        require_shape(f"boxes[{image}]", corners, "L", 4)
        require_floats(boxes=corners)
        require_one_device(**{"boxes[0]": boxes[0], f"boxes[{image}]": corners})
        corners = corners.detach().to(arithmetic_dtype(corners))
        rows.append(torch.nn.functional.pad(corners, (1, 0), value=image))
    return torch.cat(rows)
