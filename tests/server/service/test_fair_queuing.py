"""No caller can keep the engine, the decoders or the queue to itself."""

import threading
from collections import Counter
from dataclasses import dataclass
from random import Random

import grpc
import pytest
from PIL import Image

from roiserve.images import decoder
from roiserve.service import decoders
from roiserve.system.round_robin import RoundRobinQueue
from roiserve_common.proto import SERVICE, messages
from testing.seeded import encode
from testing.server_process import PATIENCE, http_client, wait_until
from testing.server_thread import image, scene


@dataclass(eq=False)
class Item:
    caller: int
    number: int


def test_a_newcomer_waits_for_at_most_one_item_of_each_caller_and_nobody_starves():
    random, turns, waiting, passed_by = Random(0), RoundRobinQueue(), [], {}
    for number in range(3000):
        if random.random() < 0.52 or not waiting:
            waiting.append(item := Item(random.choice([0, 0, 0, 1, number + 2]), number))
            turns.add(item)
        else:
            first = next(iter(turns))
            assert turns.serve_next() is first
            assert first is next(one for one in waiting if one.caller == first.caller)
            waiting.remove(first)
            passed_by.pop(first.caller, None)
            for caller in {one.caller for one in waiting} - {first.caller}:
                passed_by.setdefault(caller, Counter())[first.caller] += 1
                assert passed_by[caller][first.caller] == 1
        assert len(turns) == len(waiting)
    assert set(turns) == set(waiting)


def batch_of(s, images):
    request = messages.BatchDetectRequest(requests=[{"image": one} for one in images])
    call = s.channel.unary_unary(
        f"/{SERVICE}/BatchDetect", response_deserializer=messages.BatchDetectResponse.FromString
    )
    return call.future(request.SerializeToString())


def a_stream(s):
    return s.callers.submit(lambda: len(list(s.client.detect_stream([image(130)] * 40)))), 16


def a_batch(s):
    return s.callers.submit(lambda: len(batch_of(s, [image(130)] * 256).result().results)), 64


def many_calls(s):
    return s.callers.submit(lambda: [one.result() for one in [s.send(130) for _ in range(40)]]), 40


@pytest.mark.parametrize("hog", [a_stream, a_batch, many_calls])
@pytest.mark.parametrize("width", [131, 70], ids=["same canvas", "another canvas"])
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


def test_a_deadline_is_judged_by_the_callers_own_wait():
    with scene() as s:
        batching, jobs = a_batch(s)
        wait_until(lambda: s.jobs == jobs)
        s.scheduler.models["gated"].queue._in_backlog.add(100, images=1)
        (small,) = s.queue(131, timeout=1000)  # behind all 64, it would need 8,000 s
        s.model.gate.set()
        assert (small.result().width, batching.result()) == (131, 256)


@pytest.mark.parametrize("limit", [{"requests": 1}, {"requests": 5}, {"bytes": 1 << 20}], ids=str)
def test_a_batch_waits_for_its_own_images_instead_of_refusing_them(limit):
    with scene(**limit, open_gate=True) as s:
        results = batch_of(s, [image(120 + n % 50) for n in range(256)]).result().results
        assert [one.response.width for one in results] == [120 + n % 50 for n in range(256)]
        assert s.value("roiserve_upload_bytes") == 0


def test_a_caller_who_has_filled_the_queue_gives_its_newest_place_to_another():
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


@pytest.fixture
def slow_decoding(monkeypatch):
    """One thread in each pool, on which images 100 pixels high are quick and others wait."""

    def shrunk(*arguments):
        decoded = real(*arguments)
        order.append(decoded.original.width)
        if decoded.original.height != 100:
            assert gate.wait(PATIENCE)
        return decoded

    real, gate, order = decoder._downscale, threading.Event(), []
    monkeypatch.setattr(decoder, "_downscale", shrunk)
    monkeypatch.setattr(decoders, "cores", lambda: 1)
    monkeypatch.setattr(decoders, "_SPARE_THREADS", 0)
    yield gate, order
    gate.set()


def test_a_small_image_is_decoded_while_large_ones_are_under_way(slow_decoding):
    gate, order = slow_decoding
    with scene(open_gate=True) as s:
        large = batch_of(s, [encode(Image.new("RGB", (2000, 1500)), "PNG")] * 3)
        wait_until(lambda: order)
        assert s.client.detect(image(131)).width == 131
        gate.set()
        assert [one.response.width for one in large.result().results] == [2000] * 3


def test_callers_take_turns_to_be_decoded(slow_decoding):
    gate, order = slow_decoding
    with scene(open_gate=True) as s:
        many = batch_of(s, [encode(Image.new("RGB", (130, 99)))] * 10)
        wait_until(lambda: s.service.in_flight == 10 and order)
        small = s.send(131)
        wait_until(lambda: len(s.service._decoders._small._waiting) == 10)
        gate.set()
        assert (small.result().width, len(many.result().results)) == (131, 10)
    assert order.index(131) == 1
