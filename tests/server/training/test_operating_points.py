import numpy as np
import pytest

from roiserve.training.operating_points import best_f1_point, operating_point
from roiserve.training.voc_eval import ClassMatches


def test_operating_points_match_a_search_over_every_threshold():
    random = np.random.default_rng(0)
    for _ in range(30):
        scores = random.integers(1, 40, 30) / 40
        hits = random.random(30) < scores
        matches = ClassMatches(int(hits.sum()) + 2, scores.tolist(), hits.tolist())
        f1s = [
            200 * hits[scores >= at].sum() / ((scores >= at).sum() + matches.objects)
            for at in scores
        ]
        assert best_f1_point(matches, 0.01).f1 == pytest.approx(max(f1s))
    matches = ClassMatches(4, [0.9, 0.41, 0.3, 0.2], [False, True, True, False])
    assert best_f1_point(matches, 0.01) == pytest.approx((0.25, 200 / 3, 50, 400 / 7))
    assert operating_point(matches, 0.95) == (0.95, None, 0, 0)
    assert best_f1_point(ClassMatches(1, [0.9], [False]), 0.01) is None
