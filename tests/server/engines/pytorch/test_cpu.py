"""The PyTorch engine on a CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.images.decoder import decode
from roiserve.models.preprocessing.collate import Collator
from roiserve.store.folder import load_model
from testing import seeded
from testing.seeded import encode, photo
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


def test_a_batch_that_is_run_in_chunks_keeps_its_order(model_folder, images, monkeypatch):
    monkeypatch.setattr("roiserve.engines.pytorch.cpu._PIXELS_PER_THREAD", 1)
    engine = CpuEngine(load_model(str(model_folder)), Plan())
    alone = [list(engine.run([image]).instances[0]) for image in images]
    assert list(map(list, engine.run(images).instances)) == alone


def test_a_class_mask_applies_before_the_cap_and_to_its_own_image(spec, tmp_path, images):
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
