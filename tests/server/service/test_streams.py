"""Several images in one call, through both clients."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from roiserve.api.ports import PortSettings
from roiserve.core.errors import NotServingError
from roiserve.service.streams import STREAM_WINDOW as WINDOW
from roiserve_client import AsyncClient, Error
from roiserve_common.proto import SERVICE, messages
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, assert_same_detections, wait_until
from testing.server_thread import fails, image, in_loop, scene


def summary(outcomes):
    return [one.code.name if isinstance(one, Error) else one.width for one in outcomes]


@pytest.mark.parametrize("method", ["detect_batch", "detect_stream"])
def test_each_image_has_its_own_outcome_in_order(either_client, server, client, method):
    good = [encode(photo(200, 150)), photo(90, 160, 1), np.array(photo(333, 111, 2))]
    images = [good[0], b"hello", good[1], "absent.jpg", b"", good[2], bytes((64 << 20) + 1)]
    with either_client(server.address) as other:
        outcomes = list(getattr(other, method)(images, min_score=0.2, labels=["red", "blue"]))
    bad = "INVALID_ARGUMENT"
    assert summary(outcomes) == [200, bad, 90, bad, bad, 333, "RESOURCE_EXHAUSTED"]
    assert "absent.jpg" in str(outcomes[3])
    for sent, outcome in zip(good, (outcomes[i] for i in (0, 2, 5)), strict=True):
        alone = client.detect(sent, min_score=0.2, labels=["red", "blue"])
        assert_same_detections(outcome.detections, alone.detections)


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


def test_a_batch_has_a_limit():
    request = messages.BatchDetectRequest(requests=[{}] * 257).SerializeToString()
    nested = messages.BatchDetectRequest(requests=[{"labels": [""] * 200_000}]).SerializeToString()
    with scene() as s:
        for data, cause in [
            (request, "at most 256 images, not 257"),
            (request * 1000, "more than 30,000 fields"),
            (nested, "more than 30,000 fields"),
            (b"\xff" * 300_000, "not a valid BatchDetectRequest"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                s.channel.unary_unary(f"/{SERVICE}/BatchDetect")(data)


def test_a_stream_waits_for_its_own_frames_instead_of_overflowing_the_queue():
    with scene(requests=2, open_gate=True) as s:
        assert summary(s.client.detect_stream([image(130)] * 40)) == [130] * 40


def test_the_server_reads_no_further_than_its_window():
    frame = messages.StreamDetectRequest(request={"image": image(130)}).SerializeToString()
    with scene() as s:
        call = s.channel.stream_stream(f"/{SERVICE}/StreamDetect")(iter([frame] * 100))
        wait_until(lambda: s.value("roiserve_queue_depth", model="gated") == WINDOW - 1)
        threading.Event().wait(0.2)
        assert s.service.in_flight == WINDOW
        s.model.gate.set()
        assert len(list(call)) == 100
        assert max(map(len, s.model.batches)) == 3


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


def test_a_default_stream_outlasts_a_restart_that_takes_longer_than_a_call_would_wait(
    either_client,
):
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
        for _ in range(2):  # each gives up after its three seconds
            with fails("UNAVAILABLE"):
                client.list_models()
        with scene(listening=same_port, open_gate=True):
            assert summary(rest.result()) == [131]
