"""The contract between a model family and everything that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from roiserve.models.batch import ImageBatch
from roiserve.models.spec import ModelSpec


class Detections(NamedTuple):
    """Each image's boxes, best first, padded to a fixed K so that no size depends on the data."""

    boxes: Tensor
    """float32 [N, K, 4] as x1, y1, x2, y2, in pixels of the resized image and clipped to it."""
    scores: Tensor
    """float32 [N, K]"""
    labels: Tensor
    """int64 [N, K]: positions in the model's labels."""
    counts: Tensor
    """int64 [N]: how many of the K rows are real."""


class Found(NamedTuple):
    """One object, as a caller sees it."""

    label: str
    score: float
    box: Sequence[float]
    """x1, y1, x2, y2, where the upright image spans 0 to its width and 0 to its height."""


class Detector(nn.Module):
    """No image's result may depend on the others. An engine times each child module as a stage."""

    def forward(self, batch: ImageBatch) -> Detections:
        raise NotImplementedError


@dataclass(frozen=True)
class Model:
    name: str
    spec: ModelSpec
    detector: Detector
