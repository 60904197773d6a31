"""Merging what is found in an image's tiles."""

import numpy as np
import pytest

import roiserve
from roiserve.core.images import Size
from roiserve.core.instances import KEYPOINTS, MASKS, Instances
from roiserve.images.size_policy import SizePolicy
from roiserve.images.tiles import inference_crops
from roiserve.service.tile_merge import merge
from roiserve_common.boxes import area, clip_boxes, intersection_area

SIZING, IMAGE = SizePolicy(300, 400, 32, True), Size(800, 1000)
PIECES = inference_crops(IMAGE, 400, SIZING)  # columns start at 0, 300 and 600
WHOLE = PIECES[0]


def found_by(score_in, objects, pieces=PIECES, extras=lambda box, crop: {}):
    """What a perfect model reports: the part of each object that a piece shows."""
    by_piece = {}
    for crop in pieces:
        rows = []
        for box in np.float32(objects):
            share = intersection_area(box, np.float32(crop)) / area(box)
            if share > 0 and (score := score_in(crop, share)):
                seen = clip_boxes(box, np.float32(crop)) - np.tile(crop[:2], 2)
                rows.append((seen, score, extras(seen, crop)))
        by_piece[crop] = Instances(
            np.float32([box for box, _, _ in rows]).reshape(-1, 4),
            np.float32([score for _, score, _ in rows]),
            np.zeros(len(rows), np.int64),
            ["thing"],
            {
                name: np.float32([own[name] for *_, own in rows]).reshape(-1, *np.shape(sample))
                for name, sample in extras(np.zeros(4), crop).items()
            },
        )
    return by_piece


def in_tiles(crop, share):
    return 0.9 * (crop != WHOLE)


def assert_finds(by_piece, objects):
    merged = merge(by_piece)
    assert sorted(merged.boxes.tolist()) == sorted(map(list, objects))
    assert merged.scores.min() > 0.5
    return merged


@pytest.mark.parametrize("left", [150, 290, 330, 385])
def test_a_small_object_inside_a_larger_one_of_its_class_is_kept(left):
    objects = [(120, 40, 480, 280), (left, 100, left + 40, 160)]
    assert_finds(found_by(lambda crop, share: 0.9, objects), objects)


def test_neighbours_in_a_crowd_stay_apart():
    objects = [(x, y, x + 44, y + 80) for x in range(5, 950, 31) for y in range(20, 700, 70)]
    assert_finds(found_by(in_tiles, objects), objects)


def test_a_confident_fragment_does_not_remove_the_whole_object():
    objects = [(340, 50, 460, 120)]
    by_piece = found_by(
        lambda crop, share: (0.6 if share == 1 else 0.99) * (crop != WHOLE), objects
    )
    assert assert_finds(by_piece, objects).scores == pytest.approx([0.6], abs=0.01)


@pytest.mark.parametrize("whole_score", [0, 0.9])
def test_an_object_longer_than_a_tile_is_one_object(whole_score):
    objects = [(30, 40, 980, 90), (30, 100, 980, 140), (60, 150, 900, 780)]
    by_piece = found_by(lambda crop, share: whole_score if crop == WHOLE else 0.9, objects[:2])
    assert_finds(by_piece, objects[:2])
    assert_finds(found_by(lambda crop, share: 0.9 * (crop == WHOLE), objects[2:]), objects[2:])


def test_what_a_better_view_denies_scores_low():
    small, in_overlap = [(100, 50, 130, 80)], [(370, 50, 400, 80)]
    only_whole = found_by(lambda crop, share: 0.9 * (crop == WHOLE), small)
    only_at_an_edge = found_by(lambda crop, share: 0.9 * (crop == PIECES[1]), in_overlap)
    assert merge(only_whole).scores < 0.1
    assert merge(only_at_an_edge).scores < 0.5


def test_a_stitched_object_has_all_of_its_mask_and_the_surest_keypoints():
    def extras(box, crop):
        mask = np.zeros((28, 28))
        mask[:14] = 1
        points = [(x - crop.x1, 60, crop.x1 <= x < crop.x2) for x in (50, 950)]
        return {MASKS: mask, KEYPOINTS: [(x * sure, y, sure) for x, y, sure in points]}

    objects = [(30, 40, 980, 90)]
    merged = assert_finds(found_by(in_tiles, objects, extras=extras), objects)
    assert ((merged.extras[MASKS][0] > 0.5) == (np.arange(28) < 14)[:, None]).all()
    assert merged.extras[KEYPOINTS].tolist() == [[[50, 60, 1], [950, 60, 1]]]


@pytest.mark.parametrize("seed", range(5))
def test_scattered_objects_come_back_once_each(seed):
    random = np.random.default_rng(seed)
    size = Size(*random.integers(900, 2000, 2).tolist())
    cells = [
        (x, y) for x in range(0, size.width - 150, 150) for y in range(0, size.height - 150, 150)
    ]
    objects = [
        tuple((np.tile(cell, 2) + random.integers((0, 0, 80, 80), (60, 60, 150, 150))).tolist())
        for cell in cells
    ]
    pieces = inference_crops(size, int(random.integers(200, 600)), SIZING)
    assert_finds(found_by(lambda crop, share: 0.9, objects, pieces), objects)


def test_nothing_found_is_an_empty_result():
    assert not merge(found_by(lambda crop, share: 0, [(0, 0, 9, 9)]))


def test_a_fragment_that_stops_short_of_its_edge_does_not_remove_a_long_object():
    long = [50, 50, 650, 150]
    by_piece = found_by(lambda crop, share: 0.9, [long])
    by_piece[PIECES[1]].boxes[0, 2] -= 30
    assert_finds(by_piece, [long])


def test_a_long_object_that_only_the_whole_image_shows_keeps_its_score():
    size, long = Size(3000, 4000), [1000, 1000, 1900, 1400]
    pieces = inference_crops(size, 768, SIZING)
    assert_finds(found_by(lambda crop, _: 0.9 * (crop == pieces[0]), [long], pieces), [long])


def lines_found(lines, whole_sees_them):
    """A perfect model's boxes for thin lines, each given by its two ends, and their true boxes."""
    traces = [np.linspace(*ends, 2000).round() for ends in lines]

    def boxes_in(crop):
        parts = (one[((one >= crop[:2]) & (one < crop[2:])).all(1)] - crop[:2] for one in traces)
        return [(*part.min(0), *part.max(0) + 1) for part in parts if len(part)]

    by_piece = {}
    for crop in inference_crops(IMAGE, 200, SIZING):
        boxes = np.float32(boxes_in(crop) if whole_sees_them or crop != WHOLE else [])
        scores, classes = np.full(len(boxes), 0.9, np.float32), np.zeros(len(boxes), np.int64)
        by_piece[crop] = Instances(boxes.reshape(-1, 4), scores, classes, ["cable"])
    return by_piece, boxes_in(WHOLE)


@pytest.mark.parametrize("whole_sees_them", [False, True])
@pytest.mark.parametrize("length", [120, 700])
def test_a_thin_object_at_any_slant_is_one_object(length, whole_sees_them):
    for angle in np.radians(range(0, 180, 5)):
        reach = length / 2 * np.array([np.cos(angle), np.sin(angle)])
        line = np.subtract((490, 410), reach), np.add((490, 410), reach)
        merged = assert_finds(*lines_found([line], whole_sees_them))
        assert merged.scores == pytest.approx([0.9])


def test_two_slanted_objects_that_cross_stay_two():
    lines = [((140, 100), (840, 630)), ((100, 700), (900, 90))]
    assert_finds(*lines_found(lines, whole_sees_them=False))


def test_the_slanted_cable_is_one_object(shared):
    with roiserve.load(str(shared / "inputs/extent"), device="cpu") as model:
        (cable,) = model.detect(shared / "inputs/rasters/slanted.png", tile=256).detections
    assert cable.box == pytest.approx((96, 96, 905, 905), abs=8)
