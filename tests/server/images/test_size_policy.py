import pytest

from roiserve.core.images import Size
from roiserve.images.size_policy import SizePolicy

WHOLE, REDUCED = SizePolicy(448, 576, 64, False), SizePolicy(48, 64, 32, True)


@pytest.mark.parametrize(
    ("original", "resized", "canvas"),
    [
        ((375, 500), (432, 576), (448, 576)),
        ((500, 333), (576, 384), (576, 384)),
        ((3000, 3000), (448, 448), (448, 448)),
        ((3, 10_000), (1, 576), (64, 576)),
    ],
)
def test_sizes(original, resized, canvas):
    assert WHOLE.resized(Size(*original)) == resized
    assert WHOLE.canvas(Size(*resized)) == canvas
