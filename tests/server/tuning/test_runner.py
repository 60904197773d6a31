from itertools import product

import pytest
import torch
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from roiserve.convert.calibrate import measure_ranges
from roiserve.core.images import Crop, DecodeOptions, Size
from roiserve.engines.factory import open_engine
from roiserve.store.folder import load_model, save_model
from roiserve.tuning.candidates import (
    Candidate,
    Levels,
    Precision,
    Sides,
    exact_candidate,
    levels_to_try,
    sides_to_try,
)
from roiserve.tuning.runner import Runner
from roiserve.tuning.samples import Sample
from roiserve.tuning.work import WorkCounter
from testing import seeded, source_models
from testing.environment import ON_X86

pytestmark = [pytest.mark.usefixtures("seeded_hub"), pytest.mark.slow]


@pytest.fixture
def sample(tmp_path):
    seeded.photo(160, 120).save(tmp_path / "photo.png")
    return Sample(tmp_path / "photo.png", DecodeOptions(), Crop(0, 0, 160, 120), True, None)


def runner_of(folder):
    return Runner(load_model(str(folder)), torch.device("cpu"), {})


@pytest.mark.parametrize("levels", [Levels(0, 1), Levels(1, 2)])
def test_a_candidate_is_torchvisions_model_with_those_levels_cut(levels, folder_of, tmp_path):
    candidate = Candidate(Precision(), Sides(64, 96), levels, 30)
    model = runner_of(folder_of("whole")).plain_model(candidate)
    save_model(tmp_path, model.spec, model.detector)
    assert len(model.detector.backbone.neck.output) == 4 - levels.pooling

    theirs = seeded.torchvision_whole()
    rpn, heads, first = theirs.rpn, theirs.roi_heads, levels.proposing
    theirs.transform.min_size, theirs.transform.max_size = (64,), 96
    rpn._post_nms_top_n["testing"] = 30
    anchors = rpn.anchor_generator
    rpn.anchor_generator = AnchorGenerator(anchors.sizes[first:], anchors.aspect_ratios[first:])
    rpn.register_forward_pre_hook(lambda _, x: (x[0], dict(list(x[1].items())[first:]), x[2]))
    names = list("0123"[levels.pooling :])
    heads.box_roi_pool = MultiScaleRoIAlign(names, 7, 2)
    heads.mask_roi_pool = heads.keypoint_roi_pool = MultiScaleRoIAlign(names, 14, 2)
    photo, engine = source_models.photo(113, 150), open_engine(str(tmp_path), "cpu")
    expected = source_models.torchvision_predictions(theirs, photo, engine.spec)
    source_models.assert_agree_whole(engine, photo, expected, at_least=10)


@pytest.mark.parametrize("kind", ["whole", "rfcn"])
def test_a_sweep_on_shared_maps_gives_each_candidates_own_answers(kind, folder_of, sample):
    runner = runner_of(folder_of(kind))
    sides, levels = sides_to_try(runner.spec)[1], levels_to_try(runner.spec)[:4:3]
    candidates = [Candidate(Precision(), sides, *rest) for rest in product(levels, (40, 10))]
    (answers,) = runner.sweep(candidates, [sample])
    assert len({tuple(x.score for x in one.detections) for one in answers.values()}) == len(
        candidates
    )
    for candidate in candidates[1::2]:
        alone = runner.predict(runner.engine(candidate), sample)
        source_models.assert_same_answer(alone, answers[candidate], at_least=3)


@pytest.mark.skipif(not ON_X86, reason="needs an x86 CPU")
def test_a_sweep_may_mix_pyramids_of_floats_and_of_bytes(folder_of, sample):
    runner = runner_of(folder_of("whole"))
    runner.ranges = measure_ranges(runner.model, [sample.decode(runner.spec.preprocessing.sizing)])
    precision = Precision("int8", frozenset(["backbone.neck.output.0"]))
    candidates = [Candidate(precision, Sides(64, 96), Levels(x, 1), 40) for x in (0, 1)]
    (answers,) = runner.sweep(candidates, [sample])
    alone = runner.predict(runner.engine(candidates[1]), sample)
    source_models.assert_same_answer(alone, answers[candidates[1]], at_least=3)


def test_the_work_is_that_of_the_layers(folder_of):
    runner = runner_of(folder_of("whole"))
    work, exact = WorkCounter(runner, Size(96, 128)), exact_candidate(runner.spec)
    box_head = 256 * 49 * 64 + 64 * 64 + 64 * (4 + 12)
    assert work(exact) - work(exact._replace(proposals=39)) == pytest.approx(2 * box_head, 0.01)
    rpn_on_p2 = (96 // 4) * (128 // 4) * (256 * 256 * 9 + 256 * 15)
    saved = work(exact) - work(exact._replace(levels=Levels(0, 1)))
    assert saved == pytest.approx(2 * rpn_on_p2, 0.01)
