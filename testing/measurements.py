"""Made-up measurements of CUDA plans, for autotuning to decide on."""

from dataclasses import replace

import numpy as np

from roiserve.core.instances import Instances
from roiserve.engines.autotune.search import Measurement
from roiserve.engines.plan import Plan

FASTEST = Plan("torch", "fp16", 16, graphs=True, tuned_kernels=True, fusion=True)
ROWS = np.arange(20)
BOXES = np.float32([(40 * row, 0, 40 * row + 30, 30) for row in ROWS])
EXTRAS = {
    "masks": np.full((20, 28, 28), 0.2, np.float32),  # empty, once they are thresholded
    "keypoints": np.float32([[(x1 + 9, 9, 1), (x1 + 20, 20, 1)] for x1 in BOXES[:, 0]]),
}
FOUND = Instances(BOXES, np.float32(0.9 - ROWS / 50), 0 * ROWS, ("cat", "dog"), EXTRAS)
RIGHT = Measurement([(0, FOUND)] * 5, [(4, 0.004), (1, 0.002)])
WRONG = {
    "labels": replace(FOUND, class_ids=FOUND.class_ids + 1),
    "scores": replace(FOUND, scores=FOUND.scores / 2),
    "boxes": FOUND.shifted(0, 9),
    "nan": FOUND.shifted(np.nan, np.nan),
    "missing": FOUND[:0],
    "extra": Instances.concatenate([FOUND[:10].shifted(0, 99), FOUND]),
    "masks": replace(FOUND, extras=EXTRAS | {"masks": 0 * EXTRAS["masks"]}),
    "keypoints": replace(FOUND, extras=EXTRAS | {"keypoints": EXTRAS["keypoints"][:, ::-1]}),
}


def wrong_in_the_last_image(found):
    return RIGHT._replace(answers=[*RIGHT.answers[1:], (0, found)])
