import numpy as np
import pytest

from roiserve.core.errors import RequestError
from roiserve.core.images import Crop, Size
from roiserve.images.size_policy import FixedSizePolicy, SizePolicy
from roiserve.images.tiles import inference_crops, tile_grid

SIZING, IMAGE = SizePolicy(300, 400, 32, True), Size(800, 1000)


def test_tiles_cover_any_image_with_an_overlap():
    random = np.random.default_rng(0)
    for height, width, tile in random.integers((1, 1, 100), (3000, 3000, 900), (50, 3)).tolist():
        tiles = tile_grid(Size(height, width), tile, SIZING)
        assert len({one.size for one in tiles}) == 1
        assert max(tiles[0].size) <= tile
        for axis, side in ((0, width), (1, height)):
            starts, ends = np.array(sorted({one[axis::2] for one in tiles})).T
            assert (starts[0], ends[-1]) == (0, side)
            assert (ends[:-1] - starts[1:] >= 0.2 * (ends[0] - starts[0]) - 1).all()


def test_a_tile_has_the_shape_of_the_models_input():
    fixed = FixedSizePolicy(100, 200, 1, False, size=Size(100, 200), stretches=True)
    assert tile_grid(Size(2000, 3000), 800, SIZING)[0].size == (600, 800)
    assert tile_grid(Size(3000, 2000), 800, SIZING)[0].size == (800, 600)
    assert tile_grid(Size(3000, 2000), 800, fixed)[0].size == (400, 800)
    assert inference_crops(Size(500, 700), 800, SIZING) == [Crop(0, 0, 700, 500)]
    with pytest.raises(RequestError, match="tiles, and the limit is 2,000"):
        tile_grid(Size(10**6, 10**6), 32, SIZING)
