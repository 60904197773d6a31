"""Admission and batching, through a real port, with an engine that waits to be let through."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from roiserve.core.errors import DeviceMemoryError
from roiserve.core.requests import Request
from roiserve.engines.device_errors import translate_device_errors
from roiserve.images.decoder import max_decoded_bytes
from roiserve.service.decoders import PixelBudget
from testing.fake_engine import BREAKS_THE_MODEL, NEVER_FITS, OVERFLOWS, StandIn
from testing.seeded import small_spec
from testing.server_process import PATIENCE, wait_until
from testing.server_thread import fails, image, scene

ROOM_FOR_ANY = len(image(130)) + max_decoded_bytes(small_spec(None).preprocessing.sizing)
HELD = len(image(130)) + 130 * 100 * 3


def widths(calls):
    return [call.result().width for call in calls]


def test_a_free_engine_takes_the_oldest_request_and_others_of_its_canvas():
    with scene() as s:
        calls = s.queue(130, 131, 70, 132, 71, 133, 134)
        s.model.gate.set()
        assert widths(calls) == [130, 131, 70, 132, 71, 133, 134]
        assert s.model.batches == [[130], [131, 132, 133], [70, 71], [134]]


@pytest.mark.parametrize("limit", [{"requests": 2}, {"bytes": HELD + ROOM_FOR_ANY}])
def test_a_full_queue_refuses_at_once_and_then_recovers(limit):
    with scene(**limit) as s:
        calls = s.queue(130, 130)
        assert s.value("roiserve_admitted_bytes", model="gated") == 2 * HELD
        with fails("RESOURCE_EXHAUSTED", "queue is full"):
            s.client.detect(image(130))
        s.model.gate.set()
        assert widths(calls) == [130, 130]
        assert s.client.detect(image(130)).width == 130
        assert s.value("roiserve_admitted_bytes", model="gated") == 0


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


def test_cancelled_and_expired_calls_free_their_places_and_never_reach_the_engine():
    with scene() as s:
        running, waiting, staying = s.queue(130, 131, 132)
        assert s.send(133, timeout=0.3).code() is grpc.StatusCode.DEADLINE_EXCEEDED
        running.cancel()
        waiting.cancel()
        wait_until(lambda: s.value("roiserve_requests_in_flight") == 1)
        s.model.gate.set()
        staying.result()
        assert s.model.batches == [[130], [132]]
        assert s.value("roiserve_requests_total", model="gated", code="CANCELLED") >= 2


def test_a_call_that_the_backlog_would_outlast_is_told_at_once():
    with scene() as s:
        calls = s.queue(130, 131)
        s.scheduler.models["gated"].queue._in_backlog.add(100, images=1)
        with fails("DEADLINE_EXCEEDED", "the queue takes about 250 s"):
            s.client.detect(image(132), timeout=200)
        calls += s.queue(133, timeout=400)
        s.model.gate.set()
        assert widths(calls) == [130, 131, 133]


def test_an_image_that_breaks_the_model_fails_alone_and_the_cause_stays_in_the_log(caplog):
    with scene() as s:
        first, before, failing, after = s.queue(130, 111, BREAKS_THE_MODEL, 112)
        s.model.gate.set()
        assert widths([first, before, after]) == [130, 111, 112]
        assert failing.code() is grpc.StatusCode.INTERNAL
        assert failing.details() == "the request failed; the server's log has the cause"
        assert [111, BREAKS_THE_MODEL, 112] in s.model.batches
    assert "a detail for the log alone" in caplog.text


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


def test_a_failed_batchs_tensors_are_freed_before_it_is_tried_again():
    def forward():
        activations = torch.ones(1)
        held.append(weakref.ref(activations))
        raise torch.OutOfMemoryError("CUDA out of memory")

    held = []
    with pytest.raises(DeviceMemoryError) as failure:
        translate_device_errors(torch.device("cpu"))(forward)()
    assert failure.value.__context__ is not None
    assert held[0]() is None


def test_large_images_take_turns_to_be_decoded():
    budget, inside, totals, lock = PixelBudget(100), [], [], threading.Lock()

    def decode(pixels):
        with budget.reserve(pixels):
            with lock:
                inside.append(pixels)
                totals.append(list(inside))
            threading.Event().wait(0.002)
            with lock:
                inside.remove(pixels)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(decode, [30, 30, 45, 500, 10, 60] * 10))
    assert all(sum(together) <= 100 or together == [500] for together in totals)


def test_small_images_are_decoded_together():
    budget, all_inside = PixelBudget(100), threading.Barrier(3, timeout=PATIENCE)

    def decode(pixels):
        with budget.reserve(pixels):
            return all_inside.wait()

    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(decode, [30, 30, 40])) == [0, 1, 2]


def test_refused_images_are_freed_without_the_garbage_collector():
    with scene(bytes=ROOM_FOR_ANY + 100, open_gate=True) as s:
        gc.collect()
        gc.disable()
        try:
            for data in [b"not an image", bytes(2000), image(NEVER_FITS)] * 3:
                with pytest.raises(Exception, match=r"not an image|whole queue|out of memory"):
                    s.client.detect(data)
            wait_until(lambda: not any(type(thing) is Request for thing in gc.get_objects()))
        finally:
            gc.enable()
