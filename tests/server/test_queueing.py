"""Batching and admission, through a real port, with an engine that waits to be let through."""

import asyncio
import gc
import threading
from contextlib import asynccontextmanager

import grpc
import pytest

from roiserve.engines.engine import BatchResult
from roiserve.rpc.server import serving
from roiserve.serving.admission import Admission
from roiserve.serving.pipeline import Pipeline, Request
from roiserve_client import AsyncClient, Error
from tests.server.seeded import encode, photo


class GatedEngine:
    name, default_batch_size = "gated", 3

    def __init__(self, spec):
        self.spec, self.gate, self.batches = spec, threading.Event(), []

    def warm_up(self, max_batch_size):
        pass

    def run(self, images):
        self.batches.append([image.original.width for image in images])
        assert self.gate.wait(30)
        if self.batches[-1] == [13]:
            raise RuntimeError("a detail for the log alone")
        return BatchResult([[] for _ in images], {})


class Scene:
    def __init__(self, engine, pipeline, client):
        self.engine, self.pipeline, self.client = engine, pipeline, client

    def value(self, name, **labels):
        return self.pipeline.metrics.registry.get_sample_value(name, labels) or 0

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.002)

    async def queue(self, *widths):
        """Sends images 100 high, each once the one before has been decoded."""

        def decoded():
            return self.value(
                "roiserve_stage_duration_seconds_count", model="gated", stage="decode"
            )

        calls = []
        for width in widths:
            before = decoded()
            calls.append(asyncio.create_task(self.client.detect(photo(width, 100))))
            await self.until(lambda before=before: decoded() > before and self.engine.batches)
        return calls


@asynccontextmanager
async def scene(spec, **limits):
    engine = GatedEngine(spec)
    pipeline = Pipeline([engine], admission=Admission(**limits))
    async with serving(pipeline, "127.0.0.1", 0, 0) as at, AsyncClient(at.grpc) as client:
        try:
            yield Scene(engine, pipeline, client)
        finally:
            engine.gate.set()


def test_a_free_engine_takes_the_oldest_request_and_others_of_its_canvas(spec):
    async def test():
        async with scene(spec) as s:
            calls = await s.queue(130, 131, 70, 132, 71, 133, 134)
            s.engine.gate.set()
            await asyncio.gather(*calls)
            assert s.engine.batches == [[130], [131, 132, 133], [70, 71], [134]]

    asyncio.run(test())


@pytest.mark.parametrize(
    "limits",
    [{"max_requests": 2}, {"max_bytes": int(2.5 * len(encode(photo(130, 100), compress_level=1)))}],
)
def test_a_full_queue_refuses_at_once_and_then_recovers(spec, limits):
    async def test():
        async with scene(spec, **limits) as s:
            calls = await s.queue(130, 130)
            with pytest.raises(Error, match="queue is full") as failure:
                await s.client.detect(photo(130, 100))
            assert failure.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED
            s.engine.gate.set()
            await asyncio.gather(*calls)
            assert (await s.client.detect(photo(130, 100))).width == 130

    asyncio.run(test())


def test_cancelled_calls_free_their_places_and_never_reach_the_engine(spec):
    async def test():
        async with scene(spec) as s:
            running, waiting, staying = await s.queue(130, 131, 132)
            running.cancel()
            waiting.cancel()
            await s.until(lambda: s.value("roiserve_requests_in_flight") == 1)
            s.engine.gate.set()
            await staying
            assert s.engine.batches == [[130], [132]]

    asyncio.run(test())


def test_a_failing_batch_fails_alone_and_keeps_its_cause_for_the_log(spec, caplog):
    async def test():
        async with scene(spec) as s:
            failing, following = await s.queue(13, 130)
            s.engine.gate.set()
            with pytest.raises(Error, match="log has the cause") as failure:
                await failing
            assert failure.value.code is grpc.StatusCode.INTERNAL
            assert (await following).width == 130

    asyncio.run(test())
    assert "a detail for the log alone" in caplog.text


def test_refused_images_are_freed_without_the_garbage_collector(spec):
    def alive():
        return sum(type(thing) is Request for thing in gc.get_objects())

    async def test():
        async with scene(spec, max_bytes=100) as s:
            gc.collect()
            for data in [b"not an image", bytes(200)] * 5:
                with pytest.raises(Error):
                    await s.client.detect(data)
            await s.until(lambda: not alive())

    gc.disable()
    try:
        asyncio.run(test())
    finally:
        gc.enable()
