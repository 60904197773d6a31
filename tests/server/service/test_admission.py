"""Admission control and load shedding."""

import asyncio
import gc

import grpc
import pytest

from roiserve.core.errors import QueueFullError
from roiserve.core.requests import Request
from roiserve.images.decoder import max_decoded_bytes
from roiserve.service.admission import LARGE_BYTES, Admission
from testing.fake_engine import NEVER_FITS
from testing.seeded import small_spec
from testing.server_process import http_client, wait_until
from testing.server_thread import fails, image, scene, widths

MIB = 1 << 20
MAX_REQUEST_BYTES = len(image(130)) + max_decoded_bytes(small_spec(None).preprocessing.sizing)
DECODED_REQUEST_BYTES = len(image(130)) + 130 * 100 * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", [{"requests": 2}, {"bytes": DECODED_REQUEST_BYTES + MAX_REQUEST_BYTES}]
)
def test_a_full_queue_refuses_at_once_and_then_recovers(limit):
    with scene(**limit) as s:
        calls = s.queue(130, 130)
        assert s.value("roiserve_admitted_bytes", model="gated") == 2 * DECODED_REQUEST_BYTES
        with fails("RESOURCE_EXHAUSTED", "queue is full"):
            s.client.detect(image(130))
        s.model.gate.set()
        assert widths(calls) == [130, 130]
        assert s.client.detect(image(130)).width == 130
        assert s.value("roiserve_admitted_bytes", model="gated") == 0


@pytest.mark.slow
def test_refused_images_are_freed_without_the_garbage_collector():
    with scene(bytes=MAX_REQUEST_BYTES + 100, open_gate=True) as s:
        gc.collect()
        gc.disable()
        try:
            for data in [b"not an image", bytes(2000), image(NEVER_FITS)] * 3:
                with pytest.raises(Exception, match=r"not an image|whole queue|out of memory"):
                    s.client.detect(data)
            wait_until(lambda: not any(type(thing) is Request for thing in gc.get_objects()))
        finally:
            gc.enable()


@pytest.mark.slow
def test_a_caller_who_has_filled_the_queue_gives_its_newest_permit_to_another():
    with scene(requests=20) as s, http_client(s.server.http_url) as http:
        *older, newest = s.queue(*range(130, 150))
        assert s.send(150).code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        small = s.callers.submit(http.post, "v1/detect", content=image(151))
        assert newest.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        s.model.gate.set()
        assert small.result().json()["width"] == 151
        assert [call.result().width for call in older] == list(range(130, 149))
        assert s.value("roiserve_refusals_total", model="gated", reason="queue_full") == 2
        assert s.value("roiserve_admitted_bytes", model="gated") == 0


def test_an_evicted_request_that_grows_before_it_ends_leaves_no_bytes_behind():
    async def hold(admission, permits):
        with admission.admit("busy", 10, 10) as permit:
            permits.append(permit)
            await asyncio.Event().wait()

    async def evict():
        admission, permits = Admission(16, 1000), []
        holders = [asyncio.create_task(hold(admission, permits)) for _ in range(16)]
        await asyncio.sleep(0)
        with admission.admit("newcomer", 10, 10):
            permits[-1].resize(500)  # as one of its tiles may, in a task of its own
        with pytest.raises(QueueFullError):
            await holders[-1]
        return admission.requests, admission.bytes

    assert asyncio.run(evict()) == (15, 150)


def test_large_messages_leave_a_reserve_for_small_ones_unless_they_are_alone():
    admission, large = Admission(99, 1024 * MIB), LARGE_BYTES + 1
    assert admission.has_capacity(1024 * MIB, 300 * MIB)
    admission.admit("first", 800 * MIB, 200 * MIB)
    assert admission.has_capacity(96 * MIB, large)
    assert not admission.has_capacity(97 * MIB, large)  # past seven eighths
    assert admission.has_capacity(224 * MIB, LARGE_BYTES)
    assert admission.has_capacity(60 * MIB, 56 * MIB)
    assert not admission.has_capacity(60 * MIB, 57 * MIB)  # their files would pass a quarter
