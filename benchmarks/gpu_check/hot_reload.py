"""A reload under load, with images of mixed sizes, and every answer compared with a lone one."""

import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from benchmarks.gpu_check.results import DEVICE, IMAGES, MODELS, record
from benchmarks.server import Server
from benchmarks.soak import copy_at_smaller_size
from roiserve.comparison.outcomes import MISMATCHES, MatchStatus, compare_predictions
from roiserve.comparison.predictions import Predictions
from roiserve.comparison.summary import EXACT
from roiserve.store.folder import SPEC_FILE, open_folder
from roiserve_client import Client

_CALLERS = 8


def main() -> None:
    folder = copy_at_smaller_size(str(MODELS / "rfcn"), MODELS / "reloaded", short_side=192)
    thresholds = open_folder(str(folder)).spec.thresholds
    images, done = sorted(IMAGES.iterdir()), threading.Event()
    # Graphs are asked for, since other steps share the GPU and could make them look slower.
    flags = [f"--device={DEVICE}", "--precision=fp32", "--max-batch-size=4"]
    flags += ["--cuda-graphs", "--cuda-fusion"]

    def detect(image: int) -> Predictions:
        result = client.detect(images[image], min_score=thresholds.min_score)
        return Predictions(result.detections, thresholds.min_score, thresholds.max_boxes)

    def call(seed: int) -> Counter[str]:
        counts, random = Counter[str](), Random(seed)
        while not done.is_set():
            image = random.randrange(len(images))
            outcomes = compare_predictions(alone[image], detect(image), EXACT)
            counts.update(["calls", *(outcome.status for outcome in outcomes)])
        return counts

    with (
        Server(folder, *flags) as server,
        Client(server.address, timeout=120) as client,
        ThreadPoolExecutor(_CALLERS) as callers,
    ):
        alone = list(map(detect, range(len(images))))
        running = callers.map(call, range(_CALLERS))
        try:
            (folder / SPEC_FILE).touch()
            server.process.send_signal(signal.SIGHUP)
            while not server.metric("roiserve_reloads_total"):
                time.sleep(0.2)
            time.sleep(1)  # so that the new version answers too
        finally:
            done.set()
        counts = sum(running, Counter[str]())
        reloads = server.metric("roiserve_reloads_total", outcome="loaded")
    matched, unmatched = counts[MatchStatus.MATCHED], sum(counts[kind] for kind in MISMATCHES)
    boxes = {"boxes_matched": matched, "boxes_unmatched": unmatched}
    record("Reload", reloads=reloads, calls=counts["calls"], **boxes)
    sys.exit(not (reloads and matched) or unmatched > 0)


if __name__ == "__main__":
    main()
