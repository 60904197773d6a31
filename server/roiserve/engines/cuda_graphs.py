"""A detector's launches, recorded once for each common shape and then replayed."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from roiserve.engines.stages import run_in_stages
from roiserve.models.batch import ImageBatch
from roiserve.models.detector import Detections, Detector


class Recording:
    """One graph a stage, so that events can time the stages."""

    def __init__(self, detector: Detector, inputs: ImageBatch, pool: Any) -> None:
        self._inputs = inputs
        self._stages: list[tuple[str, torch.cuda.CUDAGraph]] = []
        self._begin(pool)
        try:
            self._outputs = run_in_stages(detector, inputs, lambda name: self._cut(name, pool))
            self._outputs = Detections(*(part.clone() for part in self._outputs))
        except BaseException:
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                self._open.capture_end()
            raise
        self._open.capture_end()

    def _begin(self, pool: Any) -> None:
        self._open = torch.cuda.CUDAGraph()
        # During a reload, other threads go on using the device.
        self._open.capture_begin(pool, capture_error_mode="thread_local")

    def _cut(self, finished_stage: str, pool: Any) -> None:
        self._open.capture_end()
        self._stages.append((finished_stage, self._open))
        self._begin(pool)

    def replay(self, batch: ImageBatch, finished: Callable[[str], None]) -> Detections:
        """Rows past the batch's hold earlier images. The next replay overwrites the results."""
        count = len(batch.pixels)
        for fixed, given in zip(self._inputs, batch, strict=True):
            if fixed is not None:
                fixed[:count] = True if given is None else given
        for stage, graph in self._stages:
            graph.replay()
            finished(stage)
        self._open.replay()
        return Detections(*(part[:count] for part in self._outputs))


class Recordings:
    """Replays follow one another on one stream, so they all share their memory."""

    def __init__(self, detector: Detector, classes: int) -> None:
        self._detector, self._classes = detector, classes
        self._by_canvas: dict[torch.Size, dict[int, Recording]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._pixels = torch.empty(0)

    def add(self, batch: ImageBatch) -> None:
        # Plans and workspaces cannot be made during a capture, nor cached memory released.
        self._detector(batch)
        torch.cuda.current_stream().synchronize()
        torch.cuda.empty_cache()
        count = len(batch.pixels)
        wanted = batch.sizes.new_ones((count, self._classes), dtype=torch.bool)
        inputs = ImageBatch(self._pixels_like(batch.pixels), batch.sizes.clone(), wanted)
        recording = Recording(self._detector, inputs, self._pool)
        self._by_canvas.setdefault(batch.pixels.shape[2:], {})[count] = recording

    def find(self, batch: ImageBatch) -> Recording | None:
        """The smallest that holds the batch."""
        by_count = self._by_canvas.get(batch.pixels.shape[2:], {})
        count = min((count for count in by_count if count >= len(batch.pixels)), default=0)
        return by_count.get(count)

    def _pixels_like(self, pixels: Tensor) -> Tensor:
        if self._pixels.numel() < pixels.numel():
            self._pixels = pixels.new_zeros(pixels.numel())
        return self._pixels.as_strided(pixels.shape, pixels.stride())
