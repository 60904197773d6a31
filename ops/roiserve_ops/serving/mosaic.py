"""HOG features written in place, into the mosaic that holds all levels of a pyramid."""

from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import require_between
from roiserve_ops._parts import HOG_FEATURES, check_image, hog, hog_cells

__all__ = ["hog_cells", "hog_into"]


def hog_into(mosaic: Tensor, top: int, left: int, image: Tensor, cell_size: int) -> None:
    """Writes `hog` into a part of a mosaic [31 or more, H, W]."""
    check_image(image)
    require_between(1, 256, cell_size=cell_size)
    rows, columns = hog_cells(image.shape[1:], cell_size)
    part = mosaic[:HOG_FEATURES, top : top + rows, left : left + columns]
    if part.shape != (HOG_FEATURES, rows, columns) or min(top, left) < 0:
        raise ValueError("the features do not fit in the mosaic at that place")
    if mosaic.is_cpu and image.is_cpu and not _native.uses_cuda_kernels(mosaic):
        region = (top, left, rows, columns)
        _native.kernels.hog_in_mosaic(image.float().contiguous(), cell_size, region, mosaic)
    else:
        part.copy_(hog(image, cell_size))
