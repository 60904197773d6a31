"""An image is run again for the classes that the model's cap on boxes has crowded out."""

import asyncio
import math
from types import SimpleNamespace

import numpy as np

from roiserve.core.images import Size
from roiserve.core.instances import Instances
from roiserve.core.jobs import JobResult
from roiserve.core.requests import Call, Options
from roiserve.engines.engine import blank_batch
from roiserve.service.inference import AdmittedRequest
from roiserve.service.result_filter import ResultFilter
from testing.seeded import LABELS, small_spec

SPEC = small_spec(None)
CAP = SPEC.thresholds.max_boxes


class CappedScheduler:
    """Answers as a model does: with the best objects of the classes asked for, up to its cap."""

    def __init__(self, objects):
        self.objects, self.runs = objects, 0

    async def run(self, job):
        self.runs += 1
        found, class_mask = self.objects, job.image.class_mask
        if class_mask is not None:
            found = found[class_mask[found.class_ids]]
        return JobResult(found[:CAP], 1, {"infer": 1})


async def detect(scheduler, options):
    call, result_filter = Call("id", 0, math.inf, "caller", {}), ResultFilter(options, SPEC)
    version = SimpleNamespace(number=1, extra_outputs=())
    request = AdmittedRequest(call, b"", result_filter, None, scheduler, version, math.inf)
    (image,) = blank_batch(1, Size(32, 32))
    result = await request.run_job(image, result_filter.row_limit, math.inf)
    assert result.stage_seconds == {"infer": scheduler.runs}
    return result_filter.apply(result.instances)


def test_weak_objects_never_crowd_out_another_class():
    random, runs = np.random.default_rng(0), []
    for _ in range(100):
        scores = np.sort(random.uniform(0.01, 1, 8 * CAP).astype(np.float32))[::-1]
        class_ids = random.choice(3, len(scores), p=[0.7, 0.25, 0.05])
        objects = Instances(random.random((len(scores), 4), np.float32), scores, class_ids, LABELS)
        thresholds = random.choice([1, 0.97, 0.8, 0.3, 0.01], 3)
        options = Options(thresholds[0], dict(zip(LABELS[1:], thresholds[1:], strict=True)))
        scheduler = CappedScheduler(objects)
        expected = objects[scores >= thresholds[class_ids]][:CAP]
        assert list(asyncio.run(detect(scheduler, options))) == list(expected)
        runs.append(scheduler.runs)
    assert set(runs) == {1, 2, 3}
