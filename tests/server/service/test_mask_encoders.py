"""The encoding of masks is bounded, and stops with its caller."""

import asyncio
import threading
from contextlib import closing

import numpy as np
import pytest

from roiserve.core.errors import RequestError, TooLargeError
from roiserve.core.images import Size
from roiserve.core.instances import Instances
from roiserve.core.masks import MaskRule, encode_masks
from roiserve.service import mask_encoders
from roiserve.service.admission import Admission

RULE = MaskRule(0.5, whole_pixels=False)


def objects(count, width):
    maps = np.random.default_rng(0).random((count, 28, 28), np.float32)
    boxes = np.float32([[0, 0, width, 900]] * count)
    return Instances(
        boxes, np.ones(count, np.float32), np.zeros(count, int), ["a"], {"masks": maps}
    )


async def encode(instances, width, max_bytes=1 << 30):
    with (
        closing(mask_encoders.MaskEncoders()) as encoders,
        Admission(9, max_bytes).admit("me", 0, 0) as permit,
    ):
        return await encoders.encode(instances, Size(1000, width), RULE, permit)


def test_steps_change_no_mask():
    many = objects(25, 1500)
    whole = encode_masks(many.extras["masks"], many.boxes, Size(1000, 1500), RULE)
    assert asyncio.run(encode(many, 1500)) == whole


def steps_before_leaving(monkeypatch, step_name, call):
    """The size of each step that runs, if the caller leaves during the first."""
    steps, has_started, may_end = [], threading.Event(), threading.Event()

    def held(items, *_):
        steps.append(len(items))
        has_started.set()
        may_end.wait()
        return [""] * len(items)

    async def leave():
        task = asyncio.create_task(call)
        await asyncio.to_thread(has_started.wait)
        task.cancel()
        may_end.set()
        await asyncio.wait([task])

    monkeypatch.setattr(mask_encoders, step_name, held)
    asyncio.run(leave())
    return steps


def test_it_stops_within_one_wide_mask_of_its_caller_leaving(monkeypatch):
    call = encode(objects(100, 65_000), 65_000)
    assert steps_before_leaving(monkeypatch, "encode_masks", call) == [1]


async def trace(texts):
    with (
        closing(mask_encoders.MaskEncoders()) as encoders,
        Admission(9, 99).admit("me", 0, 0) as permit,
    ):
        return await encoders.trace(texts, Size(10, 10), permit)


def test_tracing_stops_with_its_caller(monkeypatch):
    assert steps_before_leaving(monkeypatch, "_trace", trace(["1" * 9000] * 100)) == [1]


def test_tracing_is_bounded():
    for texts in (["1" * 100_001], ["1" * 100_000] * 11):
        with pytest.raises(RequestError, match="trace the masks in the client"):
            asyncio.run(trace(texts))
    with pytest.raises(TooLargeError):
        asyncio.run(trace(["1" * 100]))


def test_the_text_counts_towards_the_queues_bytes():
    with pytest.raises(TooLargeError):
        asyncio.run(encode(objects(25, 1500), 1500, max_bytes=100_000))
