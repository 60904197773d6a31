"""Runs each request through checking, admission, decoding, batching and inference."""

import asyncio
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from prometheus_client import CollectorRegistry

from roiserve.core.errors import TooLargeError, UnknownModelError
from roiserve.core.instances import MASKS
from roiserve.core.requests import Call, Request
from roiserve.core.results import Failure, FrontEnd, Result
from roiserve.images.decoder import max_decoded_bytes
from roiserve.scheduler.interface import ModelVersion, Scheduler
from roiserve.service import uploads
from roiserve.service.admission import Admission, Limits
from roiserve.service.deadlines import job_deadline, to_failure, until_deadline
from roiserve.service.decoders import Decoders
from roiserve.service.inference import AdmittedRequest, ImageResult
from roiserve.service.mask_encoders import MaskEncoders
from roiserve.service.metrics import ServiceMetrics
from roiserve.service.model_admissions import ModelAdmissions
from roiserve.service.request_log import log_request
from roiserve.service.result_filter import ResultFilter
from roiserve.service.shared_counters import SharedCounters
from roiserve.service.tiling import Tiler
from roiserve.system.logs import request_id
from roiserve_common.limits import MAX_IMAGE_BYTES
from roiserve_common.protocol import CALLER_HEADER, REQUEST_ID_HEADER

_Message = TypeVar("_Message")
_Reply = TypeVar("_Reply")
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_LINGER_SECONDS = 2.0
_SLOW_CALLER_SECONDS = 20.0  # to finish sending a message, or reading its reply


class CapacityRequest(NamedTuple):
    """The capacity that a request needs, and where."""

    admission: Admission
    max_memory_bytes: int
    payload_bytes: int

    def fits(self, fraction: float = 1) -> bool:
        return self.admission.has_capacity(self.max_memory_bytes, self.payload_bytes, fraction)


class Service:
    """The entry point that every protocol shares. It is used from one event loop."""

    def __init__(
        self,
        scheduler: Scheduler,
        limits: Limits,
        registry: CollectorRegistry,
        counters: SharedCounters | None = None,
    ) -> None:
        """`counters` is given if this is one of several front ends, which share the limits."""
        self.health, self.registry, self.scheduler = scheduler.health, registry, scheduler
        self.closing = asyncio.Event()
        """Set when draining starts. A stream then ends, once the frames that it took are done."""
        self.uploads = uploads.UploadBudget(
            self._max_upload_bytes, counters.upload_usage() if counters else None
        )
        self._front_end = FrontEnd(counters.own, counters.front_ends) if counters else None
        metrics = ServiceMetrics(registry, lambda: self.in_flight, lambda: self.uploads.bytes)
        self.observers: list[Callable[[Call, Result | Failure], None]]
        self.observers = [metrics.observe, log_request]
        """Each is told how every request ended."""
        self._queue_bytes = limits.bytes_per_model(1)
        self._admissions = ModelAdmissions(scheduler, limits, metrics, counters)
        self._decoders = Decoders(counters, self.health)
        self._tiler, self._mask_encoders = Tiler(self._decoders), MaskEncoders()
        self._open_calls: set[asyncio.Task[Any]] = set()

    async def detect(
        self, call: Call, request: Request | Failure, encode: Callable[[Result], _Reply]
    ) -> _Reply | Failure:
        """Finds the objects in one image, and counts how that ended. Only cancelling raises.

        `request` is a `Failure` if its protocol could not read it. `encode` puts the result into
        the caller's protocol.
        """
        if isinstance(request, Failure):
            return self.record_failure(call, request)
        try:
            model, admission = self._admissions.find(request.model)
            with self.scheduler.lease_version(model) as version:
                call.model, call.model_version = model, version.model_version
                call.image_bytes = payload_bytes = request.image_bytes

                # Check.
                result_filter = ResultFilter(request.options, version.spec)
                _require_within_byte_limit(request)
                ahead = admission.requests_ahead_of(call.caller)
                wait = self.scheduler.expected_seconds(model, ahead)

                # Admit.
                max_memory_bytes = _max_memory_bytes(request, version)
                with admission.admit(call.caller, max_memory_bytes, payload_bytes) as permit:
                    deadline = job_deadline(call, request.options.queue_timeout, wait)
                    admitted = AdmittedRequest(
                        call,
                        request.image,
                        result_filter,
                        permit,
                        self.scheduler,
                        version,
                        deadline,
                    )

                    # Decode and run: whole, or as tiles whose results are merged.
                    async with until_deadline(call):
                        if result_filter.tile:
                            found = await self._tiler.run(admitted)
                        else:
                            found = await admitted.run_whole(self._decoders)

                    # Reply.
                    with call.span("reply"):
                        result = await self._make_result(admitted, found, request.options.polygons)
                        reply = encode(result)
        except asyncio.CancelledError as cancellation:
            self.record_failure(call, to_failure(call, cancellation))
            raise
        except Exception as error:
            return self.record_failure(call, to_failure(call, error))

        # Observe.
        self._observe(call, result)
        return reply

    async def _make_result(
        self, request: AdmittedRequest, found: ImageResult, needs_polygons: bool
    ) -> Result:
        """Picks the objects that were asked for, and encodes their masks."""
        call, version, permit = request.call, request.version, request.permit
        instances, masks, polygons = request.filter.apply(found.instances), None, None
        if MASKS in instances.extras and (rule := version.spec.mask_rule):
            async with until_deadline(call):
                masks = await self._mask_encoders.encode(instances, found.size, rule, permit)
                if needs_polygons:
                    polygons = await self._mask_encoders.masks_to_polygons(
                        masks, found.size, permit
                    )
        return Result(
            model=call.model,
            digest=version.digest,
            size=found.size,
            instances=instances,
            masks=masks,
            batch_size=found.batch_size,
            model_version=version.model_version,
            request_id=call.id,
            timings=call.spans,
            front_end=self._front_end,
            polygons=polygons,
        )

    def _observe(self, call: Call, outcome: Result | Failure) -> None:
        for observe in self.observers:
            observe(call, outcome)

    def open_call(
        self, connection: Hashable, headers: Mapping[str, object], timeout: float | None = None
    ) -> Call:
        """Starts a call's record. Draining waits for the current task, from now until it ends.

        The caller's own id is used only if it is too plain to forge a log line with.
        """
        callers_id = str(headers.get(REQUEST_ID_HEADER, ""))
        call_id = callers_id if _PLAIN_ID.fullmatch(callers_id) else random.randbytes(8).hex()
        request_id.set(call_id)
        if task := asyncio.current_task():
            self._open_calls.add(task)
            task.add_done_callback(self._open_calls.discard)
        now = time.monotonic()
        deadline = math.inf if timeout is None else now + timeout
        return Call(call_id, now, deadline, _identify_caller(connection, headers), headers)

    async def receive(self, call: Call, reading: Awaitable[_Message]) -> _Message | Failure:
        """Waits for a protocol to read a call's message. If that fails, the call is counted."""
        try:
            message = await reading
        except asyncio.CancelledError as cancellation:
            self.record_failure(call, to_failure(call, cancellation))
            raise
        except Exception as error:
            return self.record_failure(call, to_failure(call, error))
        call.arrived = time.monotonic()  # an upload's time is the network's, and not ours
        return message

    def record_failure(self, call: Call, failure: Failure) -> Failure:
        """Counts a request that ends without a result."""
        self._observe(call, failure)
        return failure

    async def preview(self, call: Call, request: Request, max_side: int) -> bytes:
        """The upright image as a JPEG, within the same limits as its detection."""
        name, admission = self._admissions.find(request.model)
        options = ResultFilter(request.options, self.scheduler.version(name).spec).decode_options
        _require_within_byte_limit(request)
        payload_bytes = request.image_bytes
        with admission.admit(call.caller, payload_bytes + 3 * max_side**2, payload_bytes):
            return await self._decoders.preview(request.image, options, max_side, call.caller)

    async def count_pages(self, call: Call, request: Request) -> int:
        """The number of a file's pages, within the same limits as its detection."""
        _, admission = self._admissions.find(request.model)
        _require_within_byte_limit(request)
        with admission.admit(call.caller, request.image_bytes, request.image_bytes):
            return await self._decoders.count_pages(request.image, call.caller)

    def version(self, model: str) -> ModelVersion:
        """What is being served under a name. An empty name means the default model."""
        name, _ = self._admissions.find(model)
        return self.scheduler.version(name)

    def capacity_request(self, request: Request | Failure) -> CapacityRequest | None:
        """What a request would need of its queue, or None if it would never get that far."""
        if isinstance(request, Failure):
            return None
        try:
            name, admission = self._admissions.find(request.model)
        except UnknownModelError:
            return None
        size = _max_memory_bytes(request, self.scheduler.version(name))
        return CapacityRequest(admission, size, request.image_bytes)

    @property
    def in_flight(self) -> int:
        return sum(admission.requests for admission in self._admissions)

    async def drain(self, ports_closed: asyncio.Future[Any]) -> None:
        """Waits for every admitted request, and then for a while for the ports to close.

        A port may never close by itself, since health watches and reflection streams do not end.
        """
        self.health.set_listening(False)
        self.closing.set()
        now = asyncio.get_running_loop().time
        busy_at = now()
        while not ports_closed.done():
            await asyncio.wait([ports_closed], timeout=0.05)
            if self.in_flight:
                busy_at = now()
            if now() - busy_at > (_SLOW_CALLER_SECONDS if self._open_calls else _LINGER_SECONDS):
                return

    def close(self) -> None:
        self._decoders.close()
        self._tiler.close()
        self._mask_encoders.close()

    def _max_upload_bytes(self) -> int:
        """Three eighths of a queue's bytes, and less as the queues fill, to keep the sum low."""
        admitted = sum(admission.total.bytes for admission in self._admissions)
        return max(uploads.MIN_BYTES, 3 * self._queue_bytes // 8 - admitted // 2)


def _identify_caller(connection: Hashable, headers: Mapping[str, object]) -> Hashable:
    """A client with several connections gives them one name, so that together they get one turn."""
    name = str(headers.get(CALLER_HEADER, ""))
    return name if name and _PLAIN_ID.fullmatch(name) else connection


def _require_within_byte_limit(request: Request) -> None:
    if (size := request.image_bytes) > MAX_IMAGE_BYTES:
        raise TooLargeError(f"the image has {size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}")


def _max_memory_bytes(request: Request, version: ModelVersion) -> int:
    """The most memory that a request can use: its encoded bytes plus its decoded pixels."""
    return request.image_bytes + max_decoded_bytes(version.sizing)
