"""Builds a full-size zoo model, and then times its own framework on an image whenever asked.

It runs in that framework's environment. Each line on its input gets a line with the seconds.

    python timed_zoo_model.py FRAMEWORK CONFIG OUT IMAGE
"""

import contextlib
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from zoo import BUILDERS

# With seeded scores for 13,204 classes, MMDetection's suppression takes minutes.
V3DET_WITH_80_CLASSES = {
    "roi_head.bbox_head.num_classes": 80,
    "roi_head.bbox_head.loss_cls.num_classes": 80,
}


def main(framework, config, out, image):
    with contextlib.redirect_stdout(sys.stderr):
        changes = V3DET_WITH_80_CLASSES if config.startswith("v3det") else {}
        seeded = BUILDERS[framework](config, changes, Path(out), full_size=True)

    @torch.no_grad()
    def run():
        started = time.perf_counter()
        with Image.open(image) as opened:
            (labels, _, _), _, _ = seeded.detect(
                np.asarray(opened.convert("RGB"))[..., ::-1].copy()
            )
        return time.perf_counter() - started, len(labels)

    def run_in(layout):
        seeded.model.to(memory_format=layout)
        try:
            return run()[0]
        except (RuntimeError, AssertionError):  # some of the frameworks' layers take one layout
            return float("inf")

    fastest = min((torch.contiguous_format, torch.channels_last), key=run_in)
    seeded.model.to(memory_format=fastest)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(*run(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
