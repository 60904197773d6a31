from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import roiserve_ops
from roiserve.core.errors import ModelError
from roiserve.core.images import Size
from roiserve.engines.autotune.self_check import check_kernels
from roiserve.engines.engine import Engine
from roiserve.engines.factory import open_engine
from roiserve.engines.hardware import choose_device
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.images.decoder import decode
from roiserve.models.preprocessing.collate import Collator
from roiserve.store.folder import built_in_names, load_model, open_folder
from testing import seeded
from testing.seeded import encode, photo, small_spec
from testing.server_process import assert_same_detections

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture
def images(spec):
    sizes = [(128, 96), (400, 270), (200, 140)]
    return [
        decode(encode(photo(*size, seed)), spec.preprocessing.sizing)
        for seed, size in enumerate(sizes)
    ]


def test_the_engine_gives_the_plain_models_answer_in_original_pixels(model_folder, images):
    model, image = load_model(str(model_folder)), images[1]
    with torch.no_grad():
        plain = model.detector(Collator(model.spec.preprocessing)([image]))
    (found,) = CpuEngine(model, Plan()).run([image]).instances
    assert len(found) == plain.counts > 10
    expected = plain.boxes[0, : len(found)] * torch.tensor([400 / 128, 270 / 86] * 2)
    torch.testing.assert_close(
        torch.tensor([one.box for one in found]), expected, atol=0.02, rtol=0
    )


def test_a_batch_that_is_run_in_pieces_keeps_its_order(model_folder, images, monkeypatch):
    monkeypatch.setattr("roiserve.engines.pytorch.cpu._PIXELS_PER_THREAD", 1)
    engine = CpuEngine(load_model(str(model_folder)), Plan())
    alone = [list(engine.run([image]).instances[0]) for image in images]
    assert list(map(list, engine.run(images).instances)) == alone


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


def test_a_class_filter_applies_before_the_cap_and_to_its_own_image(spec, tmp_path, images):
    capped = spec.model_copy(
        update={"thresholds": spec.thresholds.model_copy(update={"max_boxes": 5})}
    )
    engine = CpuEngine(load_model(str(seeded.write_model(tmp_path, capped))), Plan())
    (every,) = engine.run(images[:1]).instances
    rare = min(spec.labels, key=[one.label for one in every].count)
    filtered = replace(images[0], class_mask=np.array([name == rare for name in spec.labels]))
    only, unfiltered = engine.run([filtered, images[0]]).instances
    assert [one.label for one in only] == [rare] * 5
    assert_same_detections(unfiltered, every, score=1e-3, pixels=0.1)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("rfcn", name) for name in ("ps_roi_align", "deform_ps_roi_pool", "propose")),
        *(("faster-rcnn", name) for name in ("roi_align", "pyramid_roi_align", "select_boxes")),
        *(("dpm", name) for name in ("shrink", "hog", "place_parts", "select_boxes")),
        ("yolov3", "select_from_grids"),
    ],
)
def test_the_self_check_refuses_a_kernel_that_disagrees(monkeypatch, family, name):
    check_kernels(torch.device("cpu"), family)
    real, signs = getattr(roiserve_ops, name), iter([1, -1])

    def faulty(first, *others, **settings):
        sign = next(signs)
        return real(tree_map(lambda tensor: tensor * sign, first), *others, **settings)

    monkeypatch.setattr(roiserve_ops, name, faulty)
    with pytest.raises(ModelError, match=f"refusing to run on cpu: its {name} kernel"):
        check_kernels(torch.device("cpu"), family)


def test_impossible_hardware_is_an_error(model_folder):
    with pytest.raises(ModelError, match="cannot use cuda:99"):
        choose_device("cuda:99")
    with pytest.raises(ModelError, match="must be auto, cpu, cuda or cuda:N"):
        choose_device("gpu")
    with pytest.raises(ModelError, match="fp16 needs a CUDA device"):
        open_engine(str(model_folder), "cpu", PlanOptions(precision="fp16"))
