"""Arguments for `deform_conv2d`, in shapes that reach every branch of its kernels."""

from typing import NamedTuple

import torch


class Shape(NamedTuple):
    inputs: int = 16
    outputs: int = 16
    groups: int = 1
    offset_groups: int = 1
    cells: tuple[int, int] = (7, 9)
    kernel: tuple[int, int] = (3, 3)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    has_mask_and_bias: bool = True


SHAPES = {
    "plain": Shape(has_mask_and_bias=False),
    "modulated": Shape(64, 32, stride=(2, 2)),
    "grouped": Shape(64, 64, groups=16, cells=(4, 5)),
    "offset_groups": Shape(64, 8, offset_groups=4, cells=(4, 5)),
    "groups_that_straddle": Shape(90, 21, groups=3, offset_groups=2, cells=(4, 5)),
    "uneven": Shape(5, 67, kernel=(2, 3), stride=(1, 2), padding=(3, 0), dilation=(2, 1)),
    "many_cells": Shape(3, 2, cells=(23, 29)),
}


def arguments_of(name):
    """For two images. Many taps fall off the map, and some exactly on a cell or an edge."""
    shape = SHAPES[name]
    settings = {key: getattr(shape, key) for key in ("stride", "padding", "dilation")}
    maps = torch.randn(2, shape.inputs, *shape.cells)
    weight = torch.randn(shape.outputs, shape.inputs // shape.groups, *shape.kernel)
    cells = torch.conv2d(maps, weight, groups=shape.groups, **settings).shape[2:]
    taps = shape.offset_groups * shape.kernel[0] * shape.kernel[1]
    offset = torch.randn(2, 2 * taps, *cells) * 2
    offset[..., 0] = offset[..., 0].round()
    tensors = {"input": maps, "offset": offset, "weight": weight / weight[0].numel() ** 0.5}
    if shape.has_mask_and_bias:
        tensors |= {"bias": torch.randn(shape.outputs), "mask": torch.rand(2, taps, *cells)}
    return tensors | settings


def with_tensors(arguments, change):
    return {name: change(x) if torch.is_tensor(x) else x for name, x in arguments.items()}
