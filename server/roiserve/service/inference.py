"""Takes an admitted request's image, or one of its tiles, through the model."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from roiserve.core.images import DecodedImage, ImageSource, RowLimit, Size
from roiserve.core.instances import Instances
from roiserve.core.jobs import Job, JobResult
from roiserve.core.requests import Call
from roiserve.scheduler.interface import ModelVersion, Scheduler
from roiserve.service.admission import Permit
from roiserve.service.decoders import Decoders
from roiserve.service.result_filter import ResultFilter


class ImageResult(NamedTuple):
    """An image's objects, in the frame of its upright `size`, before the request's filter."""

    size: Size
    instances: Instances
    batch_size: int


@dataclass(frozen=True, slots=True)
class AdmittedRequest:
    """A request that holds a permit, and a version of its model in the scheduler."""

    call: Call
    image: ImageSource
    filter: ResultFilter
    permit: Permit
    scheduler: Scheduler
    version: ModelVersion
    queue_deadline: float
    """For its first job. Once that has run, only the caller's own deadline holds."""

    async def run_whole(self, decoders: Decoders) -> ImageResult:
        """Runs the image as one job. Unlike one that is tiled, it is shrunk as it is decoded."""
        call = self.call
        with call.span("decode"):
            image = await decoders.decode(
                self.image, self.version.sizing, self.filter.decode_options, call.caller
            )
        size = call.image_size = image.original
        self.permit.resize(call.image_bytes + image.pixels.nbytes)
        running = self.run_job(image, self.filter.row_limit, self.queue_deadline)
        del image  # so that a scheduler which copies the pixels can free these
        result = await running
        for stage, seconds in result.stage_seconds.items():
            call.add_span(stage, seconds)
        return ImageResult(size, result.instances, result.batch_size)

    def run_job(
        self, image: DecodedImage, row_limit: RowLimit, deadline: float
    ) -> Awaitable[JobResult]:
        call, class_mask = self.call, self.filter.class_mask
        if self.version.extra_outputs or class_mask is not None:
            image = replace(image, class_mask=class_mask, row_limit=row_limit)
        call.span_starts.setdefault("queue", time.monotonic())
        job = Job(call.model, self.version.number, image, deadline, call.caller)
        if self.filter.class_min_scores is None:
            return self.scheduler.run(job)
        return self._run_with_class_thresholds(job)

    async def _run_with_class_thresholds(self, job: Job) -> JobResult:
        """Runs the image again for any classes that the model's cap on boxes has crowded out."""
        runs, parts = [await self.scheduler.run(job)], []
        found, image = runs[0].instances, job.image
        while (class_mask := self.filter.classes_to_rerun(found, image.class_mask)) is not None:
            parts.append(found[~class_mask[found.class_ids]])
            image = replace(image, class_mask=class_mask)
            rerun = await self.scheduler.run(job._replace(image=image, deadline=self.call.deadline))
            found = rerun.instances[class_mask[rerun.instances.class_ids]]
            runs.append(rerun)
        instances = Instances.concatenate([*parts, found])
        best_first = np.argsort(-instances.scores, kind="stable")
        seconds = sum_by_stage(run.stage_seconds for run in runs)
        return JobResult(instances[best_first], runs[0].batch_size, seconds)


def sum_by_stage(timings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals = defaultdict[str, float](float)
    for stage_seconds in timings:
        for stage, seconds in stage_seconds.items():
            totals[stage] += seconds
    return totals
