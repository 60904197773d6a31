"""Takes an admitted image through the model: whole, or as tiles whose results are merged."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat, takewhile
from typing import NamedTuple

import numpy as np
from PIL import Image

from roiserve.core.images import Crop, DecodedImage, ImageSource, RowLimit, Size
from roiserve.core.instances import Instances
from roiserve.core.jobs import Job, JobResult
from roiserve.core.requests import Call
from roiserve.images.decoder import max_decoded_bytes
from roiserve.images.limits import BYTES_PER_PIXEL
from roiserve.images.tiles import inference_crops
from roiserve.scheduler.interface import ModelVersion, Scheduler
from roiserve.service.admission import Permit
from roiserve.service.decoders import Decoders
from roiserve.service.result_filter import ResultFilter
from roiserve.service.tile_merge import merge
from roiserve.system.fair_semaphore import FairSemaphore
from roiserve.system.threads import ThreadPool

_TILES_IN_FLIGHT = 4
# An image stays decoded until its last tile has run, so only a few may at once.
_MAX_IMAGES, _MAX_LARGE_IMAGES, _LARGE_IMAGE_PIXELS = 4, 1, 25_000_000
_SMALL_IMAGE_PIXELS = 2_100_000  # these need no slot, and count towards the queue's bytes
# A call that yields its slot has to decode again, so its turn is long enough to be worth that.
_MIN_TURN_SECONDS, _TURN_IN_DECODES = 0.5, 4
_MAIN_STAGES = ("decode", "queue", "infer")


@dataclass(frozen=True, slots=True)
class Work:
    """An admitted request."""

    call: Call
    image: ImageSource
    version: ModelVersion
    selection: ResultFilter
    place: Permit
    deadline: float
    """For its first job. Once that has run, only the caller's own deadline holds."""


class ImageResult(NamedTuple):
    """An image's objects, in the frame of its upright `size`, before the request's selection."""

    size: Size
    instances: Instances
    batch_size: int


class ImageRunner:
    """Decodes an image, splits it, runs each piece as a job, and merges the results."""

    def __init__(self, scheduler: Scheduler, decoders: Decoders) -> None:
        self._scheduler, self._decoders = scheduler, decoders
        self._images, self._large_images = (
            FairSemaphore(_MAX_IMAGES),
            FairSemaphore(_MAX_LARGE_IMAGES),
        )
        self._merging = ThreadPool(1, "merge")

    async def run(self, work: Work) -> ImageResult:
        if not work.selection.tile:
            return await self._run_whole(work)
        with work.call.span("decode"):
            size = await self._decoders.size_of(
                work.image, work.selection.decode_options, work.call.caller
            )
        if len(inference_crops(size, work.selection.tile, work.version.sizing)) == 1:
            return await self._run_whole(work)
        return await self._run_tiled(work, size)

    def close(self) -> None:
        self._merging.close()

    async def _run_whole(self, work: Work) -> ImageResult:
        call = work.call
        with call.span("decode"):
            image = await self._decoders.decode(
                work.image, work.version.sizing, work.selection.decode_options, call.caller
            )
        call.image_size = image.original
        work.place.resize(call.image_bytes + image.pixels.nbytes)
        size = image.original
        running = self._run_job(work, image, work.selection.row_limit, work.deadline)
        del image  # so that a scheduler which copies the pixels can free these
        result = await running
        for stage, seconds in result.stage_seconds.items():
            call.add_span(stage, seconds)
        return ImageResult(size, result.instances, result.batch_size)

    async def _run_tiled(self, work: Work, size: Size) -> ImageResult:
        call = work.call
        tiles_bytes = _TILES_IN_FLIGHT * max_decoded_bytes(work.version.sizing)
        is_small = size.area <= _SMALL_IMAGE_PIXELS
        picture_bytes = BYTES_PER_PIXEL * size.area if is_small else 0
        work.place.resize(call.image_bytes + tiles_bytes + picture_bytes)

        results: dict[Crop, JobResult] = {}
        is_finished = False
        while not is_finished:
            async with self._turn(work, size) as should_yield:
                is_finished = await self._run_turn(work, results, should_yield)

        assert call.image_size
        with call.span("reply"):
            crops = inference_crops(call.image_size, work.selection.tile, work.version.sizing)
            by_crop = {crop: results[crop].instances for crop in crops}
            merging = partial(merge, by_crop)
            instances = await self._merging.run(merging, call.caller)
        batch_size = max(result.batch_size for result in results.values())
        return ImageResult(call.image_size, instances, batch_size)

    @asynccontextmanager
    async def _turn(self, work: Work, size: Size) -> AsyncIterator[Callable[[], bool]]:
        """Holds a slot for a decoded image. It gives a test of whether others should have it."""
        if size.area <= _SMALL_IMAGE_PIXELS:
            yield lambda: False
            return
        slots = self._large_images if size.area > _LARGE_IMAGE_PIXELS else self._images
        holder = work.call.caller, work.call.model
        with work.call.span("queue"):
            await slots.acquire(holder)
        try:
            yield partial(slots.should_yield, holder)
        finally:
            slots.release(holder)

    async def _run_turn(
        self, work: Work, results: dict[Crop, JobResult], should_yield: Callable[[], bool]
    ) -> bool:
        """Decodes the image, and runs tiles until the turn ends. Returns whether all are done."""
        call, started = work.call, time.monotonic()
        with call.span("decode"):
            image = await self._decoders.decode_whole(
                work.image, work.selection.decode_options, call.caller
            )
        turn_ends = started + max(
            _MIN_TURN_SECONDS, _TURN_IN_DECODES * (time.monotonic() - started)
        )
        done_before = len(results)

        def may_go_on(_: Crop) -> bool:
            is_due = len(results) > done_before and time.monotonic() >= turn_ends
            return not (is_due and should_yield())

        with closing(image):  # or an error's traceback would keep the pixels
            size = call.image_size = Size(image.height, image.width)
            crops = inference_crops(size, work.selection.tile, work.version.sizing)
            waiting = takewhile(may_go_on, [crop for crop in crops if crop not in results])
            await self._run_crops(work, image, waiting, results)
        return all(crop in results for crop in crops)

    async def _run_crops(
        self,
        work: Work,
        picture: Image.Image,
        waiting: Iterator[Crop],
        results: dict[Crop, JobResult],
    ) -> None:
        """Runs a few at a time, so other callers keep their turns. A failure stops the rest."""
        call, sizing = work.call, work.version.sizing
        seconds: defaultdict[str, float] = defaultdict(float)
        deadlines = chain([] if results else [work.deadline], repeat(call.deadline))

        async def run_waiting() -> None:
            for crop, deadline in zip(waiting, deadlines, strict=False):
                started = time.monotonic()
                image = await self._decoders.decode_crop(picture, crop, sizing, call.caller)
                seconds["decode"] += time.monotonic() - started
                result = await self._run_job(work, image, work.selection.tile_row_limit, deadline)
                results[crop] = result
                # The merge makes a copy of them all.
                work.place.resize(work.place.bytes + 2 * result.instances.nbytes)
                for stage, spent in result.stage_seconds.items():
                    seconds[stage] += spent

        started = time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_TILES_IN_FLIGHT):
                    group.create_task(run_waiting())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

        # The tiles' times overlap, so each stage gets its share of the time that passed.
        total = sum(seconds[stage] for stage in _MAIN_STAGES)
        scale = (time.monotonic() - started) / total if total else 0
        for stage, spent in seconds.items():
            call.add_span(stage, spent * scale)

    def _run_job(
        self, work: Work, image: DecodedImage, row_limit: RowLimit, deadline: float
    ) -> Awaitable[JobResult]:
        call, version, class_mask = work.call, work.version, work.selection.class_mask
        if version.extra_outputs or class_mask is not None:
            image = replace(image, class_mask=class_mask, row_limit=row_limit)
        call.span_starts.setdefault("queue", time.monotonic())
        job = Job(call.model, version.number, image, deadline, call.caller)
        if work.selection.class_min_scores is None:
            return self._scheduler.run(job)
        return self._run_by_class(job, work)

    async def _run_by_class(self, job: Job, work: Work) -> JobResult:
        """Runs the image again for any classes that the model's cap on boxes has crowded out."""
        result, parts = await self._scheduler.run(job), []
        found, seconds = result.instances, defaultdict(float, result.stage_seconds)
        while (again := work.selection.crowded_out(found, job.image.class_mask)) is not None:
            parts.append(found[~again[found.class_ids]])
            job = job._replace(
                image=replace(job.image, class_mask=again), deadline=work.call.deadline
            )
            rerun = await self._scheduler.run(job)
            found = rerun.instances[again[rerun.instances.class_ids]]
            for stage, spent in rerun.stage_seconds.items():
                seconds[stage] += spent
        together = Instances.concatenate([*parts, found])
        best_first = np.argsort(-together.scores, kind="stable")
        return JobResult(together[best_first], result.batch_size, dict(seconds))
