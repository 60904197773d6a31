import logging
import re

import numpy as np
import pytest

from roiserve.core.images import Size
from roiserve.training.datasets import LabelledImage
from roiserve.training.object_sizes import report_object_sizes
from roiserve.training.recipe import apply_options, default_spec


@pytest.mark.parametrize(
    ("size", "side", "tile", "message"),
    [
        ((3000, 4000), 60, None, "the median object is 9 pixels across.*Try --tile 576"),
        ((3000, 4000), 20, 576, "is 20 pixels across.*Try --tile 288"),
        ((8000, 12000), 4, None, "Try --tile 320"),  # any smaller would give too many tiles
        ((448, 576), 22, None, "is 22 pixels across.*Try --size 1056"),
        ((3000, 4000), 60, 576, "is 60 pixels across, and a tenth are under 60\n$"),
    ],
)
def test_small_objects_are_pointed_out_with_a_flag(caplog, size, side, tile, message):
    flags = np.zeros(1, bool)
    one = LabelledImage(None, Size(*size), np.float32([[0, 0, side, side]]), ("a",), flags, flags)
    with caplog.at_level(logging.INFO, "roiserve"):
        report_object_sizes([one], apply_options(default_spec(["a"]), None, tile, None))
    assert re.search(message, caplog.text, re.DOTALL)
