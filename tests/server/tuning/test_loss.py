from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from roiserve.comparison.predictions import Predictions
from roiserve.core.instances import KEYPOINTS, MASKS
from roiserve.training.coco_eval import coco_box_ap
from roiserve.tuning.average_precision import Matches, average_precisions
from roiserve.tuning.ground_truth import BOXES, GroundTruth, from_answers
from roiserve.tuning.loss import ClassLoss, LossMeter
from roiserve_client import Box, Detection, Keypoint, Mask
from testing.label_files import labelled_image


def random_scene(random):
    """Objects, of which some are crowds, and noisy answers with duplicates and false boxes."""
    corners = random.uniform(0, 60, (count := random.integers(1, 9), 2))
    boxes = np.hstack([corners, corners + random.uniform(10, 30, (count, 2))])
    labels, crowds = random.choice(["a", "b"], count).tolist(), random.random(count) < 0.2
    found = [
        Detection(random.choice([label, "a"]), random.random(), Box(*box + random.normal(0, 2, 4)))
        for label, box in zip(labels * 2, [*boxes, *boxes], strict=True)
        if random.random() < 0.7
    ]
    objects = [Detection(x, 1, Box(*box)) for x, box in zip(labels, boxes, strict=True)]
    real, ignored = (
        [x for x, is_crowd in zip(objects, crowds, strict=True) if is_crowd == wanted]
        for wanted in (False, True)
    )
    image = labelled_image(boxes, labels, crowd=np.flatnonzero(crowds).tolist())
    return image, GroundTruth({"a", "b"}, real, ignored), sorted(found, key=lambda x: -x.score)


@pytest.mark.parametrize("seed", range(5))
def test_ap_is_cocos_for_any_resampling(seed):
    random = np.random.default_rng(seed)
    images, truths, answers = zip(*(random_scene(random) for _ in range(12)), strict=True)
    parts = [truth.match(answers[at], BOXES, at) for at, truth in enumerate(truths)]
    weights = np.vstack([np.ones(12), random.integers(0, 3, 12)])
    for label in "ab":
        objects = np.array([sum(x.label == label for x in truth.objects) for truth in truths])
        ours = average_precisions(Matches.concatenate(parts).ranked(label), objects, weights)
        for ap, row in zip(ours, weights, strict=True):
            drawn = np.repeat(range(12), row.astype(int))
            theirs = coco_box_ap([images[at] for at in drawn], [answers[at] for at in drawn])
            assert ap == pytest.approx(theirs[label].ap)


def thing(label, place, mask_width=8, point=4.0):
    pixels = np.zeros((8, 1000), np.uint8, order="F")
    pixels[:, 10 * place : 10 * place + mask_width] = 1
    mask = Mask((8, 1000), coco_masks.encode(pixels)["counts"].decode())
    box, points = Box(10 * place, 0, 10 * place + 8, 8), (Keypoint(10 * place + point, 4, 1),)
    return Detection(label, 0.9, box, mask=mask, keypoints=points)


def loss_of(objects, found):
    """Over four equal photos, in which the exact model finds every object."""
    truth = [GroundTruth({x.label for x in objects}, objects)]
    truths = [dict.fromkeys((BOXES, MASKS, KEYPOINTS), truth)] * 4
    meter = LossMeter(truths, [Predictions(objects, 0.05, 100)] * 4)
    return meter.loss([meter.match(at, Predictions(found, 0.05, 100)) for at in range(4)])


def test_the_same_answers_lose_nothing():
    objects = [thing("a", 0), thing("b", 1)]
    assert loss_of(objects, objects)[:2] == (0, 0)
    assert loss_of(objects, []).points == 100


@pytest.mark.parametrize("damage", [{"mask_width": 3}, {"point": 40.0}])
def test_masks_and_keypoints_count_where_the_boxes_stay(damage):
    assert loss_of([thing("a", 0)], [thing("a", 0, **damage)]).points == 100


def test_a_rare_class_is_not_sacrificed_to_the_mean():
    common = [thing("car", place) for place in range(99)]
    loss = loss_of([*common, thing("pram", 99)], common)
    assert loss.points == pytest.approx(1)
    assert loss.sacrificed(budget=2) == ["pram"]
    assert not loss.is_within(2)


def test_small_classes_do_not_hide_behind_a_large_one():
    cars, prams = [thing("car", x) for x in range(80)], [thing("pram", 80 + x) for x in range(20)]
    loss = loss_of([*cars, *prams], [*cars, *prams[1:]])
    assert 2 < loss.points < 3  # and not 1, as a mean over the objects


def test_a_weak_class_may_not_lose_all_that_it_has():
    assert not ClassLoss("pin", objects=10, exact=11, points=11).is_within(1)


def test_scores_that_fall_below_the_default_threshold_are_a_loss():
    loss = loss_of([thing("a", 0)], [replace(thing("a", 0), score=0.4)])
    assert (loss.points, loss.sacrificed(1)) == (0, ["a"])


def test_a_box_on_a_part_is_no_object_but_one_as_sure_is():
    whole = Detection("a", 0.99, Box(0, 0, 10, 30))
    part, child = (Detection("a", score, Box(0, 0, 10, 10)) for score in (0.8, 0.985))
    other = replace(part, label="b")
    answer = Predictions([whole, child, part, other, replace(thing("a", 5), score=0.4)], 0.05, 100)
    assert from_answers(answer, BOXES, {"a", "b"}).objects == [whole, child, other]
