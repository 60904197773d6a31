"""Dynamic batching and fair queuing, behind a real port, with an engine that waits at a gate."""

import grpc
import pytest

from testing.fake_engine import (
    BREAKS_THE_DEVICE,
    BREAKS_THE_MODEL,
    NEVER_FITS,
    OVERFLOWS,
    StandIn,
)
from testing.server_process import (
    http_client,
    wait_until,
)
from testing.server_thread import fails, health_of, image, scene, widths


@pytest.mark.slow
def test_a_free_engine_takes_the_oldest_request_and_others_of_its_canvas():
    with scene() as s:
        calls = s.queue(130, 131, 70, 132, 71, 133, 134)
        s.model.gate.set()
        assert widths(calls) == [130, 131, 70, 132, 71, 133, 134]
        assert s.model.batches == [[130], [131, 132, 133], [70, 71], [134]]


def test_a_busy_model_neither_shuts_out_nor_holds_up_a_quiet_one():
    busy, quiet = StandIn(), StandIn("quiet")
    quiet.batches, quiet.gate = busy.batches, busy.gate
    with scene(busy, quiet, requests=7) as s:
        calls = s.queue(*[130] * 7)
        assert s.send(130).code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        calls += s.queue(140, model="quiet")
        busy.gate.set()
        widths(calls)
        assert busy.batches == [[130], [140], [130] * 3, [130] * 3]


@pytest.mark.slow
def test_an_image_that_breaks_the_model_fails_alone_and_the_cause_stays_in_the_log(caplog):
    with scene() as s:
        first, before, failing, after = s.queue(130, 111, BREAKS_THE_MODEL, 112)
        s.model.gate.set()
        assert widths([first, before, after]) == [130, 111, 112]
        assert failing.code() is grpc.StatusCode.INTERNAL
        assert failing.details() == "the request failed; the server's log has the cause"
        assert [111, BREAKS_THE_MODEL, 112] in s.model.batches
    assert "a detail for the log alone" in caplog.text


@pytest.mark.slow
def test_a_batch_that_does_not_fit_in_memory_runs_in_halves():
    with scene(StandIn(batch_size=8)) as s:
        s.model.images_that_fit = 2
        calls = s.queue(*range(101, 110))
        s.model.gate.set()
        assert widths(calls) == list(range(101, 110))
        assert list(map(len, s.model.batches)) == [1, 8, 4, 2, 2, 4, 2, 2]
        assert s.value("roiserve_split_batches_total", model="gated") == 3
        with fails("RESOURCE_EXHAUSTED", "out of memory, even for this image alone"):
            s.client.detect(image(NEVER_FITS))


def test_an_overflow_fails_its_own_image_alone_and_is_counted():
    with scene(devices=["cuda:0"]) as s:
        *others, overflowing, last = s.queue(130, 131, 118, OVERFLOWS, 119)
        s.model.gate.set()
        assert widths([*others, last]) == [130, 131, 118, 119]
        assert [118, OVERFLOWS, 119] in s.model.batches
        assert overflowing.code().name == "INTERNAL"
        assert "overflowed fp16" in overflowing.details()
        assert s.value("roiserve_refusals_total", model="gated", reason="overflow") == 1


def test_each_gpu_gets_a_batch_before_any_gets_two():
    with scene(devices=["cuda:0", "cuda:1"]) as s:
        calls = s.queue(130, 131)
        wait_until(lambda: sorted(s.model.devices) == ["cuda:0", "cuda:1"])
        calls += s.queue(132, 133, 134, 135)
        s.model.gate.set()
        assert widths(calls) == list(range(130, 136))
        assert sorted(s.model.batches) == [[130], [131], [132], [133], [134, 135]]


def a_stream(s):
    return s.callers.submit(lambda: len(list(s.client.detect_stream([image(130)] * 40)))), 16


def a_batch(s):
    return s.callers.submit(lambda: len(s.send_batch([image(130)] * 70).result().results)), 64


def many_calls(s):
    return s.callers.submit(lambda: [one.result() for one in [s.send(130) for _ in range(40)]]), 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hog", "width"),
    [(a_stream, 131), (a_batch, 131), (many_calls, 131), (a_batch, 70)],  # 70 is on another canvas
)
def test_a_small_call_goes_in_the_next_batch(hog, width):
    with scene() as s, http_client(s.server.http_url) as http:
        hogging, jobs = hog(s)
        wait_until(lambda: s.jobs == jobs)
        small = s.callers.submit(http.post, "v1/detect", content=image(width))
        wait_until(lambda: s.jobs == jobs + 1)
        s.model.gate.set()
        assert small.result().json()["width"] == width
        assert hogging.result()
        assert s.model.batches[1][0] == width


def test_a_call_does_not_wait_behind_a_stream_on_its_own_connection():
    with scene() as s:
        streaming, jobs = a_stream(s)
        wait_until(lambda: s.jobs == jobs)
        small = s.callers.submit(s.client.detect, image(131))
        wait_until(lambda: s.jobs == jobs + 1)
        s.model.gate.set()
        assert (small.result().width, streaming.result()) == (131, 40)
        assert s.model.batches[1] == [131, 130, 130]


def test_calls_behind_a_failed_device_are_answered_too():
    with scene() as s:
        calls = s.queue(BREAKS_THE_DEVICE, 130, 70)
        s.model.gate.set()
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAVAILABLE}
        assert s.model.batches == [[BREAKS_THE_DEVICE]]
        assert "illegal memory access" in str(s.scheduler.health.failure)
        assert (health_of(s.channel), s.server.http_status("/livez")) == ("NOT_SERVING", 503)
