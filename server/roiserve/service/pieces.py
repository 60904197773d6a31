"""Takes an admitted image through the model: whole, or as tiles whose results are merged."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from PIL import Image

from roiserve.core.images import Crop, DecodedImage, RowLimit, Size, Source
from roiserve.core.instances import Instances
from roiserve.core.jobs import Job, JobResult
from roiserve.core.requests import Call
from roiserve.images.decoding import max_decoded_bytes
from roiserve.images.tiles import pieces_of
from roiserve.scheduler.contract import ModelVersion, Scheduler
from roiserve.service.admission import Place
from roiserve.service.decoders import Decoders
from roiserve.service.merging import merge
from roiserve.service.selection import Selection
from roiserve.system.threads import Threads

_TILES_IN_FLIGHT = 4
# A picture stays decoded until its last tile has run, so only a few may at once.
_MAX_PICTURES, _MAX_LARGE_PICTURES, _LARGE_PICTURE_PIXELS = 4, 1, 25_000_000
_MAIN_STAGES = ("decode", "queue", "infer")


@dataclass(frozen=True, slots=True)
class Work:
    """An admitted request."""

    call: Call
    image: Source
    version: ModelVersion
    selection: Selection
    place: Place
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
        self._pictures = asyncio.Semaphore(_MAX_PICTURES)
        self._large_pictures = asyncio.Semaphore(_MAX_LARGE_PICTURES)
        self._merging = Threads(1, "merge")

    async def run(self, work: Work) -> ImageResult:
        if not work.selection.tile:
            return await self._run_whole(work)
        with work.call.span("decode"):
            size = await self._decoders.size_of(work.image, work.call.caller)
        if len(pieces_of(size, work.selection.tile, work.version.sizing)) == 1:
            return await self._run_whole(work)
        return await self._run_tiled(work, size)

    def close(self) -> None:
        self._merging.close()

    async def _run_whole(self, work: Work) -> ImageResult:
        call = work.call
        with call.span("decode"):
            image = await self._decoders.decode(work.image, work.version.sizing, call.caller)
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
        call, sizing = work.call, work.version.sizing
        work.place.resize(call.image_bytes + _TILES_IN_FLIGHT * max_decoded_bytes(sizing))
        turn = self._large_pictures if size.area > _LARGE_PICTURE_PIXELS else self._pictures
        with call.span("queue"):
            await turn.acquire()
        try:
            with call.span("decode"):
                picture = await self._decoders.decode_whole(work.image, call.caller)
            with closing(picture):  # or an error's traceback would keep the pixels
                size = call.image_size = Size(picture.height, picture.width)
                results = await self._run_crops(
                    work, picture, pieces_of(size, work.selection.tile, sizing)
                )
        finally:
            turn.release()
        with call.span("reply"):
            by_crop = {crop: result.instances for crop, result in results.items()}
            instances = await self._merging.run(partial(merge, by_crop, size), call.caller)
        return ImageResult(size, instances, max(result.batch_size for result in results.values()))

    async def _run_crops(
        self, work: Work, picture: Image.Image, crops: list[Crop]
    ) -> dict[Crop, JobResult]:
        """Runs a few at a time, so other callers keep their turns. A failure stops the rest."""
        call, sizing = work.call, work.version.sizing
        results: dict[Crop, JobResult] = {}
        seconds: defaultdict[str, float] = defaultdict(float)

        async def run_from(waiting: Iterator[Crop]) -> None:
            for crop in waiting:
                started = time.monotonic()
                image = await self._decoders.decode_crop(picture, crop, sizing, call.caller)
                seconds["decode"] += time.monotonic() - started
                deadline = work.deadline if crop == crops[0] else call.deadline
                result = await self._run_job(work, image, work.selection.tile_row_limit, deadline)
                results[crop] = result
                work.place.resize(work.place.bytes + result.instances.nbytes)
                for stage, spent in result.stage_seconds.items():
                    seconds[stage] += spent

        started, waiting = time.monotonic(), iter(crops)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_TILES_IN_FLIGHT):
                    group.create_task(run_from(waiting))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

        # The tiles' times overlap, so each stage gets its share of the time that passed.
        total = sum(seconds[stage] for stage in _MAIN_STAGES)
        scale = (time.monotonic() - started) / total if total else 0
        for stage, spent in seconds.items():
            call.add_span(stage, spent * scale)
        return {crop: results[crop] for crop in crops}

    def _run_job(
        self, work: Work, image: DecodedImage, row_limit: RowLimit, deadline: float
    ) -> Awaitable[JobResult]:
        call, version, wanted = work.call, work.version, work.selection.wanted_classes
        if version.extra_outputs or wanted is not None:
            image = replace(image, wanted=wanted, row_limit=row_limit)
        call.span_starts.setdefault("queue", time.monotonic())
        return self._scheduler.run(Job(call.model, version.number, image, deadline, call.caller))
