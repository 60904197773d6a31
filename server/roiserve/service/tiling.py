"""Runs a large image as tiles, each an ordinary job, and merges their results."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial

from PIL import Image

from roiserve.core.images import Crop
from roiserve.core.jobs import JobResult
from roiserve.images.decoder import max_decoded_bytes
from roiserve.images.limits import BYTES_PER_PIXEL
from roiserve.images.tiles import inference_crops
from roiserve.service.decoders import MAX_SMALL_PIXELS, Decoders
from roiserve.service.inference import AdmittedRequest, ImageResult, sum_by_stage
from roiserve.service.tile_merge import merge
from roiserve.system.fair_semaphore import FairSemaphore
from roiserve.system.threads import ThreadPool

_TILES_IN_FLIGHT = 4
# An image stays decoded until its last tile has run. This many may at once, by their most pixels.
_CONCURRENCY_BY_PIXELS = {MAX_SMALL_PIXELS: math.inf, 25_000_000: 4, math.inf: 1}
# A call that yields its slot has to decode again, so its time slice is long enough to be worth it.
_MIN_SLICE_SECONDS, _SLICE_TO_DECODE_RATIO = 0.5, 4
_MAIN_STAGES = ("decode", "queue", "infer")


class Tiler:
    """Bounds the images that are being tiled. Callers share the slots in time slices."""

    def __init__(self, decoders: Decoders) -> None:
        self._decoders = decoders
        self._slots = {
            max_pixels: FairSemaphore(count) for max_pixels, count in _CONCURRENCY_BY_PIXELS.items()
        }
        self._merge_thread = ThreadPool(1, "merge")

    async def run(self, request: AdmittedRequest) -> ImageResult:
        call, sizing = request.call, request.version.sizing
        with call.span("decode"):
            options = request.filter.decode_options
            size = await self._decoders.read_size(request.image, options, call.caller)
        crops = inference_crops(size, request.filter.tile, sizing)
        if len(crops) == 1:
            return await request.run_whole(self._decoders)

        call.image_size = size
        # Small images have no limit on their slots, so they count towards the queue's bytes.
        image_bytes = BYTES_PER_PIXEL * size.area if size.area <= MAX_SMALL_PIXELS else 0
        tile_bytes = _TILES_IN_FLIGHT * max_decoded_bytes(sizing)
        request.permit.resize(call.image_bytes + image_bytes + tile_bytes)

        slots = next(slots for max_pixels, slots in self._slots.items() if size.area <= max_pixels)
        pending, holder = deque(crops), (call.caller, call.model)
        results: dict[Crop, JobResult] = {}
        while pending:
            with call.span("queue"):
                await slots.acquire(holder)
            try:
                should_yield = partial(slots.should_yield, holder)
                results |= await self._run_time_slice(request, pending, should_yield)
            finally:
                slots.release(holder)

        with call.span("reply"):
            by_crop = {crop: results[crop].instances for crop in crops}
            instances = await self._merge_thread.run(partial(merge, by_crop), call.caller)
        return ImageResult(size, instances, max(result.batch_size for result in results.values()))

    def close(self) -> None:
        self._merge_thread.close()

    async def _run_time_slice(
        self, request: AdmittedRequest, pending: deque[Crop], should_yield: Callable[[], bool]
    ) -> dict[Crop, JobResult]:
        """Decodes the image, and runs crops until none is left or its slot is due to another.

        A few run at a time, so that other callers keep their turns. A failure stops the rest.
        """
        call, started = request.call, time.monotonic()
        with call.span("decode"):
            options = request.filter.decode_options
            image = await self._decoders.decode_full_size(request.image, options, call.caller)
        decoded = time.monotonic()
        slice_ends = started + max(_MIN_SLICE_SECONDS, _SLICE_TO_DECODE_RATIO * (decoded - started))
        results: dict[Crop, JobResult] = {}
        is_yielding = False

        async def run_pending() -> None:
            nonlocal is_yielding
            while pending and not is_yielding:
                crop = pending.popleft()
                results[crop] = await self._run_crop(request, image, crop)
                is_yielding |= time.monotonic() >= slice_ends and should_yield()

        with closing(image):  # or an error's traceback would keep the pixels
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(_TILES_IN_FLIGHT):
                        group.create_task(run_pending())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        # The tiles' times overlap, so each stage gets its share of the time that passed.
        totals = sum_by_stage(result.stage_seconds for result in results.values())
        main_seconds = sum(totals[stage] for stage in _MAIN_STAGES)
        scale = (time.monotonic() - decoded) / main_seconds if main_seconds else 0
        for stage, seconds in totals.items():
            call.add_span(stage, seconds * scale)
        return results

    async def _run_crop(
        self, request: AdmittedRequest, image: Image.Image, crop: Crop
    ) -> JobResult:
        call, started = request.call, time.monotonic()
        tile = await self._decoders.decode_crop(image, crop, request.version.sizing, call.caller)
        decode_seconds = time.monotonic() - started
        is_first_job = crop.size == call.image_size  # the whole image goes before its tiles
        deadline = request.queue_deadline if is_first_job else call.deadline
        result = await request.run_job(tile, request.filter.tile_row_limit, deadline)
        # The merge makes a copy of them all.
        request.permit.resize(request.permit.bytes + 2 * result.instances.nbytes)
        return result._replace(stage_seconds={"decode": decode_seconds, **result.stage_seconds})
