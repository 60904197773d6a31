"""Properties of `Instances`, on seeded random results."""

import numpy as np
import pytest

from roiserve.core.instances import Instances

pytestmark = pytest.mark.parametrize("seed", range(20))


def random_instances(seed):
    """Each object's mask and keypoints are made from its box, so a mixed-up row shows."""
    random = np.random.default_rng(seed)
    boxes = random.integers(500, size=(seed, 4)).astype(np.float32)
    scores = np.sort(random.random(seed, np.float32))[::-1]
    keypoints = np.concatenate([boxes.reshape(seed, 2, 2), np.ones((seed, 2, 1), np.float32)], 2)
    extras = {"masks": boxes[:, 2:] - boxes[:, :2], "keypoints": keypoints}
    return Instances(boxes, scores, random.integers(3, size=seed), "abc", extras)


def assert_rows_hold_together(instances):
    boxes, keypoints = instances.boxes, instances.extras["keypoints"]
    np.testing.assert_array_equal(instances.extras["masks"], boxes[:, 2:] - boxes[:, :2])
    np.testing.assert_array_equal(keypoints[..., :2].reshape(-1, 4), boxes)
    assert (keypoints[..., 2] == 1).all()


def test_joining_the_parts_gives_the_whole(seed):
    whole = random_instances(seed)
    owners = np.random.default_rng(seed).integers(3, size=len(whole))
    joined = Instances.concatenate([whole[owners == owner] for owner in range(3)])
    joined = joined[np.argsort(-joined.scores)]
    assert list(joined) == list(whole) == [whole[row] for row in range(len(whole))]
    assert_rows_hold_together(joined)


def test_shifting_moves_boxes_and_keypoints_of_a_copy(seed):
    original = random_instances(seed)
    shifted = original.shifted(7, -3)
    np.testing.assert_array_equal(
        shifted.boxes, random_instances(seed).boxes + np.array([7, -3, 7, -3])
    )
    assert_rows_hold_together(shifted)
    assert_rows_hold_together(original)
