import pytest

from roiserve.core.images import Size
from roiserve.training.datasets.segmentations import Segmentation


def test_an_absurdly_long_outline_is_refused():
    size, zigzag = Size(3000, 4000), [v for x in range(3000) for v in (x, 3000 * (x % 2))]
    with pytest.raises(ValueError, match="pixels long"):
        Segmentation([zigzag], size, None).rle(size)
