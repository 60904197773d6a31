"""Splits a batch's time among a detector's stages without making the host wait for a GPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch

from roiserve.models.detector import Detector

StageCallback = Callable[[str], None]
"""Is called with a stage's name, once that stage's work is queued."""


@contextmanager
def stage_hooks(detector: Detector, on_stage_end: StageCallback) -> Iterator[None]:
    """Calls `on_stage_end` whenever one of the detector's stages has run."""
    with ExitStack() as hooks:
        for name, stage in detector.named_children():
            hooks.enter_context(
                stage.register_forward_hook(lambda *_, name=name: on_stage_end(name))
            )
        yield


class _HostEvent:
    """`torch.cuda.Event`, for work that is done when its call returns."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._seconds - self._seconds)


class StageTimer:
    """Times one batch, from now."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._marks: list[tuple[str, Any]] = []
        self.mark("")

    def mark(self, finished_stage: str) -> None:
        """The time since the last mark belongs to this stage, or to none if its name is empty."""
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()
        event.record()
        self._marks.append((finished_stage, event))

    def seconds(self) -> dict[str, float]:
        """Call this once the batch's results have reached the host."""
        seconds: dict[str, float] = {}
        for (_, start), (stage, end) in pairwise(self._marks):
            if stage:
                seconds[stage] = seconds.get(stage, 0) + start.elapsed_time(end) / 1000
        return seconds
