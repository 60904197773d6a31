"""The steps of a deformable part model (Felzenszwalb et al., 2010), in float32, for one image.

They have no gradient, and do not export to ONNX.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import require_between, require_floats, require_one_device, require_shape
from roiserve_ops._registration import define

HOG_FEATURES = 31
_LEVEL_FIELDS = 6
_MAX_PIXELS_PER_SIDE = 1 << 24


def shrink(image: Tensor, size: Sequence[int], by_area: bool = False) -> Tensor:
    """One step down a pyramid: [3, H, W] to `size`, whose sides are from half of those to all.

    A new pixel is the exact mean of the area that it covers, or else a bilinear sample.
    """
    smaller: Tensor = _shrink(image.detach(), size, bool(by_area))
    return smaller


def hog(image: Tensor, cell_size: int) -> Tensor:
    """RGB [3, H, W], from 0 to 255, to features [31, rows, columns].

    The image has H / cell_size by W / cell_size cells, rounded, and the outer ones get no features.
    A cell has 18 directions, 9 orientations and 4 texture energies, of the gradient in each pixel's
    strongest colour.
    """
    features: Tensor = _hog(image.detach(), cell_size)
    return features


def hog_cells(sides: Sequence[int], cell_size: int) -> list[int]:
    """The rows and columns of `hog`'s result, for an image's height and width."""
    return [max(0, (side + cell_size // 2) // cell_size - 2) for side in sides]


def place_parts(
    responses: Tensor,
    anchors: Tensor,
    costs: Tensor,
    levels: Sequence[Sequence[int]],
    *,
    stride: int,
    reach: int,
) -> Tensor:
    """Sums, for each window, the generalised distance transform of each part at its anchor.

    The result is [components, windows], with windows in order of level, row and column.

    Args:
        responses: [components * parts, H, W], a map of each part.
        anchors: int64 [components, parts, 2]: the y and x, in a level, where the parts of its first
            window rest.
        costs: [components * parts, 4], of dx², dx, dy² and dy. Those are where a part rests less
            where it is placed.
        levels: For each, its top, left, height and width in the maps, and then how many rows and
            columns of windows it has. Beyond a level, its edges repeat.
        stride: Cells from one window to the next.
        reach: The most that dx and dy may be.
    """
    if any(len(level) != _LEVEL_FIELDS for level in levels):
        raise ValueError("a level must be top, left, height, width, rows and columns")
    numbers = [number for level in levels for number in level]
    sums: Tensor = _place_parts(responses.detach(), anchors, costs.detach(), numbers, stride, reach)
    return sums


def check_image(image: Tensor) -> None:
    require_shape("image", image, 3, "H", "W")
    require_floats(image=image)
    require_between(1, _MAX_PIXELS_PER_SIDE, height=image.shape[1], width=image.shape[2])


def _shrink_fake(image: Tensor, size: Sequence[int], by_area: bool) -> Tensor:
    check_image(image)
    sides = list(image.shape[1:])
    if len(size) != 2 or not all(
        max(1, a // 2) <= b <= a for a, b in zip(sides, size, strict=True)
    ):
        raise ValueError(f"size must be from half of {sides} to all of it, not {list(size)}")
    return image.new_empty((3, *size), dtype=torch.float32)


def _shrink_kernel(image: Tensor, size: Sequence[int], by_area: bool) -> Tensor:
    smaller = _shrink_fake(image, size, by_area)
    _native.run("shrink", image.float().contiguous(), by_area, smaller)
    return smaller


def _hog_fake(image: Tensor, cell_size: int) -> Tensor:
    check_image(image)
    require_between(1, 256, cell_size=cell_size)
    return image.new_empty(
        (HOG_FEATURES, *hog_cells(image.shape[1:], cell_size)), dtype=torch.float32
    )


def _hog_kernel(image: Tensor, cell_size: int) -> Tensor:
    features = _hog_fake(image, cell_size)
    _native.run("hog", image.float().contiguous(), cell_size, features)
    return features


def _levels(numbers: Sequence[int]) -> list[Sequence[int]]:
    return [numbers[at : at + _LEVEL_FIELDS] for at in range(0, len(numbers), _LEVEL_FIELDS)]


def _place_parts_fake(
    responses: Tensor, anchors: Tensor, costs: Tensor, levels: list[int], stride: int, reach: int
) -> Tensor:
    require_shape("anchors", anchors, "components", "parts", 2)
    require_shape("responses", responses, anchors.shape[0] * anchors.shape[1], "H", "W")
    require_shape("costs", costs, responses.shape[0], 4)
    require_floats(responses=responses, costs=costs)
    require_one_device(responses=responses, anchors=anchors, costs=costs)
    if anchors.dtype != torch.int64:
        raise TypeError(f"anchors must be int64, not {anchors.dtype}")
    require_between(1, 256, stride=stride)
    require_between(0, 256, reach=reach)
    windows, (_, bottom, right) = 0, responses.shape
    for index, (top, left, height, width, rows, columns) in enumerate(_levels(levels)):
        if not (0 <= top < top + height <= bottom and 0 <= left < left + width <= right):
            raise ValueError(f"level {index} is empty, or not inside maps of {bottom} by {right}")
        require_between(1, _MAX_PIXELS_PER_SIDE, rows=rows, columns=columns)
        windows += rows * columns
    return responses.new_empty((anchors.shape[0], windows), dtype=torch.float32)


def _place_parts_kernel(
    responses: Tensor, anchors: Tensor, costs: Tensor, levels: list[int], stride: int, reach: int
) -> Tensor:
    sums = _place_parts_fake(responses, anchors, costs, levels, stride, reach)
    tensors = (tensor.contiguous() for tensor in (responses.float(), anchors, costs.float()))
    _native.run("place_parts", *tensors, _levels(levels), stride, reach, sums)
    return sums


_shrink = define(
    "shrink(Tensor image, int[] size, bool by_area) -> Tensor",
    _shrink_kernel,
    _shrink_fake,
    exports=False,
)
_hog = define("hog(Tensor image, int cell_size) -> Tensor", _hog_kernel, _hog_fake, exports=False)
_place_parts = define(
    "place_parts(Tensor responses, Tensor anchors, Tensor costs, int[] levels, int stride,"
    " int reach) -> Tensor",
    _place_parts_kernel,
    _place_parts_fake,
    exports=False,
)
