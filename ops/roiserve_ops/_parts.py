"""The steps of a deformable part model (Felzenszwalb et al., 2010), in float32, for one image.

They have no gradient, and do not export to ONNX.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import require_between, require_floats, require_one_device, require_shape
from roiserve_ops._registration import define

_DEPTH = 32
_MOST_PIXELS_A_SIDE = 1 << 24


def shrink(image: Tensor, size: Sequence[int], by_area: bool = False) -> Tensor:
    """One step down a pyramid: [3, H, W] to `size`, whose sides are from half of those to all.

    A new pixel is the exact mean of the area that it covers, or else a bilinear sample.
    """
    smaller: Tensor = _shrink(image.detach(), size, by_area)
    return smaller


def hog(image: Tensor, cell_size: int) -> Tensor:
    """RGB [3, H, W], from 0 to 255, to features [rows, columns, 32].

    The image has H / cell_size by W / cell_size cells, rounded, and the outer ones get no features.
    A cell has 18 directions, 9 orientations and 4 texture energies, of the gradient in each pixel's
    strongest colour, and then a zero.
    """
    features: Tensor = _hog(image.detach(), cell_size)
    return features


def distance_transform(scores: Tensor, costs: Tensor, reach: int) -> Tensor:
    """For each cell and channel of `scores` [H, W, C], the best one near it, less the move's cost.

    `costs` [C, 4] weigh dx², dx, dy² and dy, where those are this cell's position less the other's,
    and are at most `reach`.
    """
    best: Tensor = _distance_transform(scores.detach(), costs.detach(), reach)
    return best


def _check_image(image: Tensor) -> None:
    require_shape("image", image, 3, "H", "W")
    require_floats(image=image)
    require_between(1, _MOST_PIXELS_A_SIDE, height=image.shape[1], width=image.shape[2])


def _shrink_fake(image: Tensor, size: Sequence[int], by_area: bool) -> Tensor:
    _check_image(image)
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
    _check_image(image)
    require_between(1, 256, cell_size=cell_size)
    cells = (max(0, (side + cell_size // 2) // cell_size - 2) for side in image.shape[1:])
    return image.new_empty((*cells, _DEPTH), dtype=torch.float32)


def _hog_kernel(image: Tensor, cell_size: int) -> Tensor:
    features = _hog_fake(image, cell_size)
    _native.run("hog", image.float().contiguous(), cell_size, features)
    return features


def _distance_transform_fake(scores: Tensor, costs: Tensor, reach: int) -> Tensor:
    require_shape("scores", scores, "H", "W", "C")
    require_shape("costs", costs, scores.shape[2], 4)
    require_floats(scores=scores, costs=costs)
    require_one_device(scores=scores, costs=costs)
    require_between(0, 256, reach=reach)
    return scores.new_empty(scores.shape, dtype=torch.float32)


def _distance_transform_kernel(scores: Tensor, costs: Tensor, reach: int) -> Tensor:
    best = _distance_transform_fake(scores, costs, reach)
    exact = (tensor.float().contiguous() for tensor in (scores, costs))
    _native.run("distance_transform", *exact, reach, best)
    return best


_shrink = define(
    "shrink(Tensor image, int[] size, bool by_area) -> Tensor",
    _shrink_kernel,
    _shrink_fake,
    exports=False,
)
_hog = define("hog(Tensor image, int cell_size) -> Tensor", _hog_kernel, _hog_fake, exports=False)
_distance_transform = define(
    "distance_transform(Tensor scores, Tensor costs, int reach) -> Tensor",
    _distance_transform_kernel,
    _distance_transform_fake,
    exports=False,
)
