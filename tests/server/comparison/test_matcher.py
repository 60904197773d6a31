"""Which differences between two answers count, and which are rounding's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from roiserve.comparison.differences import measure_differences
from roiserve.comparison.predictions import UNUSED, Predictions
from roiserve.comparison.summary import EXACT, LOOSE, Comparison
from roiserve.convert.precision_check import measure_drift
from roiserve_client import Box, Detection, Keypoint, Mask


def cat(score=0.9, box=(0, 0, 100, 100), label="cat", **extras):
    return Detection(label, score, Box(*box), **extras)


def crowd(count):
    """Objects that are far from one another, and from `cat()`."""
    return [cat(0.8 - n / 1000, (200 * n + 500, 0, 200 * n + 600, 90)) for n in range(count)]


def compared(a, b, limits=(0.05, 1000), other_limits=None, tolerance=EXACT):
    comparison = Comparison(tolerance)
    comparison.add(
        Path("photo.jpg"), Predictions(a, *limits), Predictions(b, *other_limits or limits)
    )
    return comparison


def mask_of(pixels):
    rle = coco_masks.encode(np.asfortranarray(pixels, np.uint8))
    return Mask(pixels.shape, rle["counts"].decode())


def top_rows(rows):
    return mask_of(np.arange(400)[:, None].repeat(100, 1) < rows)


@pytest.mark.parametrize(
    ("found", "kinds"),
    [
        ([], {"missing": 1}),
        ([cat(), cat(label="dog")], {"matched": 1, "extra": 1}),
        ([cat(label="dog")], {"missing": 1, "extra": 1}),
        ([cat(0.902)], {"changed": 1}),
        ([cat(0.8, (0, 0, 100, 104))], {"changed": 1}),
        ([cat(), cat()], {"matched": 1, "extra": 1}),
    ],
)
def test_one_real_difference_among_many_objects_fails(found, kinds):
    comparison = compared([cat(), *crowd(200)], [*found, *crowd(200)])
    assert comparison.counts == kinds | {"matched": 200 + kinds.get("matched", 0)}
    assert not comparison.agrees


def test_rounding_passes_and_is_reported():
    comparison = compared([cat()], [cat(0.9009, (0, 0, 100, 100.4))])
    assert comparison.agrees
    assert comparison.largest.score == pytest.approx(0.0009)
    assert comparison.largest.box_pixels == pytest.approx(0.4)


def test_two_empty_answers_prove_nothing():
    assert not compared([], []).agrees
    assert not compared([cat(0.0504)], []).agrees


def test_an_object_at_the_threshold_is_no_difference_unless_the_thresholds_differ():
    assert compared([cat(), cat(0.0504, (5, 5, 7, 7))], [cat()]).agrees
    assert not compared([cat(), cat(0.052, (5, 5, 7, 7))], [cat()]).agrees
    assert not compared([cat(), cat(0.2, (5, 5, 7, 7))], [cat()], other_limits=(0.3, 1000)).agrees


def test_a_tie_at_the_cap_is_no_difference_unless_the_caps_differ():
    a, b = cat(0.3, (0, 0, 9, 9)), cat(0.3002, (50, 50, 70, 70))
    assert compared([cat(), a], [cat(), b], limits=(0.05, 2)).agrees
    assert not compared([cat(), a], [cat(), b], limits=(0.05, 3)).agrees
    assert not compared([cat(), a], [cat()], (0.05, 2), other_limits=(0.05, 1)).agrees


def test_a_class_that_we_never_report_only_takes_up_places():
    theirs = [cat(), cat(0.5, label=UNUSED)]
    assert compared(theirs, [cat(), cat(0.4, (0, 0, 9, 9))], limits=(0.05, 2)).agrees


def test_a_tie_of_scores_in_nms_is_no_difference_nor_is_what_its_winner_suppresses():
    rival, survivor = cat(0.90001, (20, 0, 120, 100)), cat(0.4, (48, 0, 148, 100))
    comparison = compared([cat(), survivor, *crowd(5)], [rival, *crowd(5)])
    assert comparison.counts == {"matched": 5, "near_tie": 2}
    assert comparison.agrees


@pytest.mark.parametrize(("scale", "agrees"), [(1, True), (10, False)])
def test_a_tie_among_the_proposals_is_believed_of_weak_objects_alone(scale, agrees):
    """`rfcn-voc` gives these for one photo, alone and in a batch of four."""
    alone = cat(0.0354 * scale, (199.9, 68.3, 250.5, 109.1))
    batched = cat(0.0324 * scale, (217.3, 75.5, 253.4, 117.1))
    assert compared([*crowd(9), alone], [*crowd(9), batched], (0.01, 100)).agrees == agrees


def test_a_rare_class_whose_boxes_have_all_moved_is_a_difference():
    bikes = [replace(one, label="bike") for one in crowd(4)]
    moved = [replace(one, box=Box(*np.add(one.box, 9).tolist())) for one in bikes]
    assert not compared([*crowd(400), *bikes], [*crowd(400), *moved]).agrees
    assert not compared(bikes, bikes[:2] + moved[2:]).agrees


def test_lost_masks_are_a_difference_and_gained_ones_are_not():
    whole = [cat(mask=top_rows(9))]
    assert not compared(whole, [cat()]).agrees
    assert compared([cat()], whole).agrees


@pytest.mark.parametrize(("shift", "is_acceptable"), [(5, True), (30, False), (50, False)])
def test_a_precision_that_moves_every_box_far_is_not_acceptable(shift, is_acceptable):
    moved = [replace(x, box=Box(*np.add(x.box, [shift, 0] * 2).tolist())) for x in crowd(60)]
    drift = measure_drift([Predictions(crowd(60), 0.05, 100)], [Predictions(moved, 0.05, 100)])
    assert drift.is_acceptable == is_acceptable


@pytest.mark.parametrize(("height", "agrees"), [(50.001, True), (48, False)])
def test_an_overlap_at_the_threshold_of_nms_is_no_difference(height, agrees):
    others = [cat(), *crowd(3)]
    assert compared([*others, cat(0.6, (0, 0, 100, height))], others).agrees == agrees


def test_boxes_that_have_all_moved_are_not_near_ties():
    moved = [replace(one, box=Box(*np.add(one.box, 1).tolist())) for one in crowd(50)]
    assert not compared(crowd(50), moved).agrees
    assert not compared(crowd(50), crowd(50)[:45] + moved[45:]).agrees
    assert not compared(crowd(1), moved[:1]).agrees
    assert compared(crowd(50), moved, tolerance=LOOSE).agrees


@pytest.mark.parametrize(("rows", "kind"), [(299, "matched"), (296, "changed"), (0, "changed")])
def test_masks_are_compared(rows, kind):
    comparison = compared([cat(mask=top_rows(300))], [cat(mask=top_rows(rows))])
    assert comparison.counts == {kind: 1}
    assert comparison.largest.mask_iou == pytest.approx(rows / 300)


def test_a_mask_that_is_pasted_a_pixel_further_is_a_near_tie():
    assert compared([cat(mask=top_rows(50))], [cat(mask=top_rows(51))]).counts == {"near_tie": 1}


def test_mask_overlap_is_pycocotools():
    random = np.random.default_rng(0)
    for _ in range(100):
        shape = random.integers(1, 12, 2)
        a, b = (mask_of(random.random(shape) < random.choice([0.1, 0.5, 1])) for _ in range(2))
        gap = measure_differences(cat(mask=a), cat(mask=b)).mask
        both, either = (
            coco_masks.area(coco_masks.merge([a.rle, b.rle], intersect=x)) for x in (True, False)
        )
        assert gap == (either - both, either)


@pytest.mark.parametrize(
    ("point", "kind"),
    [
        ((0.9, 0, 1), "matched"),
        ((1.1, 0, 2), "changed"),
        ((0, 0, 9), "changed"),
        ((9, 9, 1), "near_tie"),
    ],
)
def test_keypoints_are_compared(point, kind):
    a, b = (cat(keypoints=(Keypoint(*one), Keypoint(5, 5, 1))) for one in ((0, 0, 1), point))
    assert compared([a], [b]).counts == {kind: 1}


def test_the_order_of_the_objects_does_not_matter_and_each_gets_one_outcome():
    random = np.random.default_rng(1)
    for _ in range(30):
        corners = random.uniform(0, 60, (20, 2))
        boxes = np.hstack([corners, corners + random.uniform(5, 40, (20, 2))]).tolist()
        objects = list(map(cat, random.uniform(0.1, 1, 20).tolist(), boxes))
        shuffled = [objects[row] for row in random.permutation(20)]
        assert compared(objects, shuffled).counts == {"matched": 20}
        assert compared(objects, shuffled[5:]).counts.total() == 20
