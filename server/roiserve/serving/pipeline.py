"""A request's way through the server: admit, decode, queue, infer, reply."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self, TypeVar

import numpy as np

from roiserve.engines.engine import Engine
from roiserve.errors import ModelError, RequestError, UnknownModelError
from roiserve.images.decoding import decode
from roiserve.images.sizing import Size
from roiserve.models.detector import Found
from roiserve.models.spec import Thresholds
from roiserve.serving.admission import Admission
from roiserve.serving.batcher import Batcher
from roiserve.serving.metrics import Metrics, ModelMetrics

_DEFAULT_MIN_SCORE = 0.5
_MAX_DECODERS = 8  # each may hold a whole image's pixels
_Reply = TypeVar("_Reply")


class Request(NamedTuple):
    image: bytes
    model: str = ""
    min_score: float | None = None
    max_boxes: int | None = None


class Answer(NamedTuple):
    model: str
    size: Size
    found: list[Found]
    batch_size: int


class Pipeline:
    """Entering it warms the engines up. The first engine answers requests that name no model."""

    def __init__(
        self,
        engines: Sequence[Engine],
        max_batch_size: int | None = None,
        admission: Admission | None = None,
    ) -> None:
        self.engines = engines
        self._admission = admission or Admission()
        self.metrics = Metrics(lambda: self._admission.requests)
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DECODERS), "decode")
        self._batchers: dict[str, Batcher] = {}
        for engine in engines:
            if engine.name in self._batchers:
                raise ModelError(f"two models are named {engine.name}; rename one's folder")
            metrics = ModelMetrics(self.metrics, engine.name)
            self._batchers[engine.name] = Batcher(engine, max_batch_size, metrics)

    async def __aenter__(self) -> Self:
        for batcher in self._batchers.values():
            await batcher.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)
        for batcher in self._batchers.values():
            await batcher.close()

    def resolve(self, model: str) -> str:
        """The name of the model that a request means."""
        if model and model not in self._batchers:
            served = ", ".join(self._batchers)
            raise UnknownModelError(f"no model is named {model[:100]!r}; this server has {served}")
        return model or self.engines[0].name

    async def detect(self, request: Request, reply: Callable[[Answer], _Reply]) -> _Reply:
        """`reply` puts the answer into the caller's protocol, and is timed as the last stage."""
        arrived = time.perf_counter()
        batcher = self._batchers[self.resolve(request.model)]
        engine, metrics = batcher.engine, batcher.metrics
        min_score, max_boxes = _limits(request, engine.spec.thresholds)
        with self._admission.admit(len(request.image)):
            with metrics.time_stage("decode"):
                sizing = engine.spec.preprocessing.sizing
                image = await asyncio.wrap_future(
                    self._decoders.submit(decode, request.image, sizing)
                )
            outcome = await batcher.detect(image)
            with metrics.time_stage("reply"):
                found = [one for one in outcome.found[:max_boxes] if one.score >= min_score]
                response = reply(Answer(engine.name, image.original, found, outcome.batch_size))
        metrics.request_duration.observe(time.perf_counter() - arrived)
        return response


def _limits(request: Request, model: Thresholds) -> tuple[float, int]:
    # Scores travel as float32, and 0.01 arrives as a little less.
    floor = float(np.float32(model.min_score))
    min_score = max(_DEFAULT_MIN_SCORE, floor) if request.min_score is None else request.min_score
    max_boxes = model.max_boxes if request.max_boxes is None else request.max_boxes
    if not floor <= min_score <= 1:
        raise RequestError(f"min_score must be from {model.min_score:g} to 1, not {min_score:g}")
    if not 1 <= max_boxes <= model.max_boxes:
        raise RequestError(f"max_boxes must be from 1 to {model.max_boxes}, not {max_boxes}")
    return min_score, max_boxes
