"""`Mask.polygons()`, against pycocotools' rasteriser and SciPy's connected components."""

import numpy as np
import pytest
from pycocotools import mask as coco
from scipy import ndimage

from roiserve.core.masks import compress_runs
from roiserve_client import Mask


def mask_of(pixels):
    rle = coco.encode(np.asfortranarray(pixels, np.uint8))
    return Mask(tuple(rle["size"]), rle["counts"].decode())


def inside(ring, size):
    return coco.decode(coco.frPyObjects([np.ravel(ring).tolist()], *size))[..., 0].astype(int)


def signed_area(ring):
    x, y = np.transpose(ring)
    return (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


@pytest.mark.parametrize("density", [0, 0.3, 0.6, 0.8, 0.97, 1])
def test_each_polygon_is_exactly_one_connected_part_with_simple_rings(density):
    random = np.random.default_rng(0)
    for _ in range(40):
        pixels = random.random(random.integers(1, 16, 2)) < density
        parts, count = ndimage.label(pixels)
        drawn = []
        for outer, *holes in mask_of(pixels).polygons():
            assert signed_area(outer) > 0
            assert all(signed_area(hole) < 0 for hole in holes)
            assert all(len(set(ring)) == len(ring) for ring in (outer, *holes))
            filled = inside(outer, pixels.shape) - sum(inside(x, pixels.shape) for x in holes)
            drawn.append(parts[filled == 1][0])
            assert np.array_equal(filled, parts == drawn[-1])
        assert sorted(drawn) == list(range(1, count + 1))


def test_an_island_in_a_hole_is_a_polygon_of_its_own():
    pixels = np.pad(np.pad([[1]], 1), 1, constant_values=1)
    assert mask_of(pixels).polygons() == [
        [[(0, 0), (5, 0), (5, 5), (0, 5)], [(1, 4), (4, 4), (4, 1), (1, 1)]],
        [[(2, 2), (3, 2), (3, 3), (2, 3)]],
    ]


def test_an_empty_run_splits_nothing():
    mask = Mask((4, 1), compress_runs(np.array([1, 1, 0, 2, 0, 0])))
    assert mask.polygons() == [[[(0, 1), (1, 1), (1, 4), (0, 4)]]]


def test_a_run_is_not_taken_column_by_column():
    width = 10**10
    mask = Mask((1, width), compress_runs(np.array([0, width])))
    assert mask.polygons() == [[[(0, 0), (width, 0), (width, 1), (0, 1)]]]
