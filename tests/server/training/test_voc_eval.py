from statistics import mean

import pytest

from roiserve.core.instances import Detection
from roiserve.training.voc_eval import average_precisions
from testing.label_files import labelled_image


def test_average_precision_follows_the_voc_2007_rule():
    boxes = [[x, 0, x + 10, 10] for x in (0, 20, 40, 60, 80)]
    image = labelled_image(boxes, ("cat", "cat", "cat", "cat", "dog"), difficult=[3])
    answer = [
        Detection("cat", 0.95, (60, 0, 70, 10)),  # on a difficult object: ignored
        Detection("cat", 0.9, (0, 0, 10, 10)),  # a hit: precision 1 at recall 1/3
        Detection("cat", 0.8, (0, 0, 10, 9)),  # a second box on the same object
        Detection("cat", 0.7, (80, 0, 90, 10)),  # the wrong class
        Detection("cat", 0.6, (20, 0, 30, 6)),  # a hit: precision 1/2 at recall 2/3
        Detection("cat", 0.5, (40, 0, 50, 4)),  # too little overlap
    ]
    cat = 100 * mean([1] * 4 + [0.5] * 3 + [0] * 4)
    assert average_precisions([image], [answer]) == pytest.approx({"cat": cat, "dog": 0})
