"""Several images in one call, through both clients."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from roiserve.api.ports import PortSettings
from roiserve.core.errors import NotServingError
from roiserve.service.streams import STREAM_WINDOW as WINDOW
from roiserve_client import AsyncClient, Error, _retries
from testing.seeded import photo
from testing.server_process import PATIENCE, wait_until
from testing.server_thread import fails, image, in_loop, scene


def summary(outcomes):
    return [one.code.name if isinstance(one, Error) else one.width for one in outcomes]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["detect_batch", "detect_stream"])
def test_none_one_and_very_many(either_client, method):
    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        detect, widths = getattr(client, method), [120 + n % 50 for n in range(300)]
        assert list(detect([])) == []
        assert summary(detect(map(image, widths))) == widths
        assert summary(detect(np.zeros((2, 100, 130, 3), np.uint8))) == [130, 130]
        for one in ("one.jpg", Path("one.jpg"), np.zeros((5, 64, 3), np.uint8), photo(9, 9)):
            with fails("INVALID_ARGUMENT", "several images"):
                list(detect(one))
        with fails("INVALID_ARGUMENT", "labels is empty"):
            list(detect([image(130)], labels=[]))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["detect_batch", "detect_stream"])
def test_no_image_is_lost_when_one_finds_the_server_unavailable(either_client, method):
    def fails_once(*arguments):
        if next(calls) == 7:
            raise NotServingError("not now")
        return run(*arguments)

    with scene(open_gate=True) as s, either_client(s.server.address, retry_for=PATIENCE) as client:
        calls, run, s.scheduler.run = itertools.count(), s.scheduler.run, fails_once
        answers = list(getattr(client, method)(map(image, range(120, 160))))
        assert summary(answers) == list(range(120, 160))
        assert s.value("roiserve_requests_total", model="gated", code="UNAVAILABLE") == 1


def test_an_answer_does_not_wait_for_the_next_frame(either_client):
    frames = SimpleQueue()
    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        answers = client.detect_stream(iter(frames.get, None))
        for width in (130, 70, 131):
            frames.put(image(width))
            assert next(answers).width == width
        frames.put(None)
        assert list(answers) == []


def test_leaving_an_endless_stream_frees_the_server_and_the_source(either_client):
    count = itertools.count()
    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        answers = client.detect_stream(image(130) for _ in count)
        next(answers)
        answers.close()
        wait_until(lambda: s.service.in_flight == 0)
        assert next(count) <= WINDOW + 1


def test_a_fault_in_the_source_follows_the_frames_before_it(either_client):
    def camera():
        yield image(130)
        raise OSError("unplugged")

    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        answers = client.detect_stream(camera())
        assert next(answers).width == 130
        with pytest.raises(OSError, match="unplugged"):
            next(answers)


def test_a_cancelled_source_ends_its_stream():
    async def camera():
        yield image(130)
        raise asyncio.CancelledError

    async def watch(address):
        async with AsyncClient(address) as client:
            answers = client.detect_stream(camera())
            assert (await anext(answers)).width == 130
            with pytest.raises(asyncio.CancelledError):
                await anext(answers)

    with scene(open_gate=True) as s:
        in_loop(watch(s.server.address)).result(PATIENCE)


@pytest.mark.slow
def test_a_stream_outlives_a_restart_with_one_answer_a_frame(either_client):
    widths = [120 + n % 50 for n in range(100)]
    with scene(open_gate=True) as s:
        address = s.server.address
    same_port = replace(PortSettings(), port=int(address.rpartition(":")[2]))
    with either_client(address, retry_for=PATIENCE) as client:
        answers, seen = client.detect_stream(map(image, widths)), []
        for count in (20, 20, 99):
            with scene(listening=same_port, open_gate=True):
                seen += itertools.islice(answers, count)
    assert summary(seen) == widths


@pytest.mark.parametrize("read_ahead", [1, 3])
def test_a_stream_reads_only_as_far_ahead_as_it_is_told(either_client, read_ahead):
    def camera():
        for _ in range(20):
            leads.append(len(leads) + 1 - answered)
            yield image(130)

    leads, answered = [], 0
    with scene() as s, either_client(s.server.address) as client:
        s.callers.submit(lambda: wait_until(lambda: s.jobs == read_ahead) and s.model.gate.set())
        for _ in client.detect_stream(camera(), read_ahead=read_ahead):
            answered += 1
        assert (answered, max(leads)) == (20, read_ahead)
        with fails("INVALID_ARGUMENT", "read_ahead must be"):
            next(client.detect_stream([], read_ahead=0))


@pytest.mark.slow
def test_a_default_stream_outlasts_a_restart_that_takes_longer_than_a_call_would_wait(
    either_client, monkeypatch
):
    def skip_pause(retries, error):
        nonlocal now
        seconds = pause_after(retries, error)
        if now < restart_seconds:
            now += seconds
            return 0
        return seconds

    now, restart_seconds, pause_after = 0, 10, _retries.Retries.pause_after
    monkeypatch.setattr(_retries.Retries, "pause_after", skip_pause)
    monkeypatch.setattr(_retries, "time", SimpleNamespace(monotonic=lambda: now))
    frames = SimpleQueue()
    with scene(open_gate=True) as s:
        same_port = replace(PortSettings(), port=int(s.server.address.rpartition(":")[2]))
        client = either_client(s.server.address)
        answers = client.detect_stream(iter(frames.get, None))
        frames.put(image(130))
        assert next(answers).width == 130
    with client, ThreadPoolExecutor(1) as reader:
        frames.put(image(131))
        frames.put(None)
        rest = reader.submit(list, answers)
        wait_until(lambda: now >= restart_seconds or rest.done())
        with scene(listening=same_port, open_gate=True):
            assert summary(rest.result()) == [131]
