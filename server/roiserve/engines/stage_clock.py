"""Splits a batch's time among a detector's stages without making the host wait for a GPU."""

import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from roiserve.models.detector import Detector


class _HostEvent:
    """`torch.cuda.Event`, for work that is done when its call returns."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._seconds - self._seconds)


class StageClock:
    def __init__(self, detector: Detector, device: torch.device) -> None:
        self._new_event = (
            partial(torch.cuda.Event, enable_timing=True) if device.type == "cuda" else _HostEvent
        )
        self._marks: list[tuple[str, Any]] = []
        for name, stage in detector.named_children():
            stage.register_forward_hook(lambda *_, name=name: self.mark(name))

    def start(self) -> None:
        self._marks.clear()
        self.mark("start")

    def mark(self, finished_stage: str) -> None:
        event = self._new_event()
        event.record()
        self._marks.append((finished_stage, event))

    def seconds(self) -> dict[str, float]:
        """Call this once the batch's results have reached the host."""
        return {
            stage: start.elapsed_time(end) / 1000
            for (_, start), (stage, end) in pairwise(self._marks)
        }
