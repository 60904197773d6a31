"""Which canvases every engine warms up."""

from random import Random

import pytest
import torch

from roiserve.core.images import Size
from roiserve.engines.engine import Engine
from roiserve.engines.plan import Plan
from roiserve.store.folder import built_in_names, open_folder
from testing.seeded import small_spec


@pytest.mark.parametrize("name", built_in_names())
def test_warm_up_has_every_canvas_of_a_built_in_model(name):
    engine, random = Engine(name, open_folder(name).spec, torch.device("cpu"), Plan()), Random(0)
    shapes = (Size(*(round(2 ** random.uniform(0, 13)) for _ in "hw")) for _ in range(20_000))
    reached = {engine.sizing.canvas(engine.sizing.resized(shape)) for shape in shapes}
    assert {images[0].canvas for images in engine.warm_up_batches()} == reached


def test_warm_up_has_a_square_where_the_canvases_are_many():
    spec = small_spec(None)
    large = spec.preprocessing.model_copy(update={"short_side": 800, "long_side": 1333})
    engine = Engine(
        "it", spec.model_copy(update={"preprocessing": large}), torch.device("cpu"), Plan()
    )
    canvases = [images[0].canvas for images in engine.warm_up_batches()]
    assert len(canvases) == 7
    assert {(800, 800), (800, 1088), (1088, 800)} < set(canvases)
