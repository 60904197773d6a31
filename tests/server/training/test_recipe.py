from dataclasses import replace

import pytest

from roiserve.training.datasets import read_dataset
from roiserve.training.recipe import apply_options, default_spec, hold_out
from testing.squares import write_squares


def test_validation_images_are_never_trained_on(tmp_path):
    data = read_dataset(write_squares(tmp_path, train=30, val=4))
    assert [len(part) for part in hold_out(data)] == [30, 4]
    images, held = hold_out(replace(data, train=data.train + data.val))  # as with a trainval list
    assert (len(images), len(held)) == (31, 3)
    assert not {image.path for image in images} & {image.path for image in held}


@pytest.mark.parametrize(
    ("size", "tile", "sides"),
    [
        (None, None, (448, 576)),
        (900, None, (700, 900)),
        (None, 900, (700, 900)),
        (288, 900, (224, 288)),
    ],
)
def test_the_input_has_the_size_asked_for_or_else_does_not_shrink_a_tile(size, tile, sides):
    spec = apply_options(default_spec(["a"]), size, tile, None)
    assert (spec.preprocessing.sizing.largest, spec.format_version) == (sides, 2 if tile else 1)
