"""The decoders' threads, and their budget of pixels."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from roiserve.images import decoder
from roiserve.service import decoders
from roiserve.service.decoders import PixelBudget
from roiserve.system import threads
from testing.seeded import encode
from testing.server_process import PATIENCE, wait_until
from testing.server_thread import image, scene


def test_large_images_take_turns_to_be_decoded():
    budget, inside, totals, lock = PixelBudget(100), [], [], threading.Lock()

    def decode(pixels):
        with budget.reserve(pixels):
            with lock:
                inside.append(pixels)
                totals.append(list(inside))
            for _ in range(20):
                time.sleep(0)  # lets the other threads in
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


@pytest.mark.slow
def test_a_small_image_is_decoded_while_large_ones_are_under_way(slow_decoding):
    gate, order = slow_decoding
    with scene(open_gate=True) as s:
        large = s.send_batch([encode(Image.new("RGB", (2000, 1500)), "PNG")] * 3)
        wait_until(lambda: order)
        assert s.client.detect(image(131)).width == 131
        gate.set()
        assert [one.response.width for one in large.result().results] == [2000] * 3


@pytest.mark.slow
def test_callers_take_turns_to_be_decoded(slow_decoding):
    gate, order = slow_decoding
    with scene(open_gate=True) as s:
        many = s.send_batch([encode(Image.new("RGB", (130, 99)))] * 10)
        wait_until(lambda: s.service.in_flight == 10 and order)
        small = s.send(131)
        wait_until(lambda: len(s.service._decoders._small._waiting) == 10)
        gate.set()
        assert (small.result().width, len(many.result().results)) == (131, 10)
    assert order.index(131) == 1


@pytest.fixture
def endless_decoding(monkeypatch):
    """One thread in each pool. An image 130 pixels wide is decoded only once the gate opens."""

    def shrunk(picture, *arguments):
        if picture.width == 130:
            started.append(threading.current_thread().name)
            assert gate.wait(PATIENCE)
        return real(picture, *arguments)

    real, gate, started = decoder._downscale, threading.Event(), []
    monkeypatch.setattr(decoder, "_downscale", shrunk)
    monkeypatch.setattr(decoders, "cores", lambda: 1)
    monkeypatch.setattr(threads, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(threads, "_STUCK_TICKS", math.inf)
    yield gate, started
    gate.set()


@pytest.mark.slow
def test_a_decode_that_proves_slow_stops_holding_up_small_images(endless_decoding):
    gate, started = endless_decoding
    with scene(open_gate=True) as s:
        slow = [s.send(130) for _ in range(3)]
        wait_until(lambda: len(started) == 3)
        assert s.client.detect(image(131)).width == 131
        assert not any(call.done() for call in slow)
        gate.set()
        assert [call.result().width for call in slow] == [130] * 3
        wait_until(lambda: not s.service._decoders._small._slow)


@pytest.mark.slow
def test_one_caller_cannot_take_every_spare_thread(endless_decoding):
    gate, started = endless_decoding
    with scene(open_gate=True) as s:
        many = s.callers.submit(s.client.detect_batch, [image(130)] * 30)
        wait_until(lambda: "decode large" in started)
        assert s.client.detect(image(131)).width == 131
        assert started.count("decode") == decoders._MAX_SLOW_PER_CALLER
        gate.set()
        assert len(many.result()) == 30


@pytest.mark.slow
def test_liveness_fails_while_the_decoders_are_stuck(endless_decoding, monkeypatch):
    gate, started = endless_decoding
    monkeypatch.setattr(decoders, "_SPARE_THREADS", 1)
    with scene(open_gate=True) as s:
        calls = [s.send(130)]
        wait_until(lambda: started and s.service._decoders._small._slow)
        monkeypatch.setattr(threads, "_STUCK_TICKS", 5)
        assert s.server.http_status("/livez") == 200
        calls.append(s.send(130))
        wait_until(lambda: s.server.http_status("/livez") == 503)
        gate.set()
        wait_until(lambda: s.server.http_status("/livez") == 200)
        assert [call.result().width for call in calls] == [130] * 2
