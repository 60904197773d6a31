"""What the server needs of anything that runs a model, and what the engines share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from roiserve.images.decoding import DecodedImage
from roiserve.images.sizing import Size
from roiserve.models.detector import Found
from roiserve.models.spec import ModelSpec

# Photos and video frames, on their side and upright.
_COMMON_SHAPES = (Size(3, 4), Size(2, 3), Size(9, 16), Size(4, 3), Size(3, 2), Size(16, 9))


class BatchResult(NamedTuple):
    found: list[list[Found]]
    """For each image, its boxes, best first."""
    stage_seconds: dict[str, float]
    """Where the batch's time went, if the engine can tell."""


class Engine(Protocol):
    name: str
    spec: ModelSpec
    default_batch_size: int

    def warm_up(self, max_batch_size: int) -> None:
        """Does ahead of time the work that the first requests would otherwise pay for."""

    def run(self, images: Sequence[DecodedImage]) -> BatchResult:
        """The images share a canvas. All calls, `warm_up` too, should come from one thread."""


def default_batch_size(on_gpu: bool) -> int:
    """A CPU is busy with one image already, so a large batch would only add to the wait."""
    return 16 if on_gpu else 4


def warm_up_batches(
    spec: ModelSpec, max_batch_size: int, on_gpu: bool
) -> Iterator[list[DecodedImage]]:
    sizing = spec.preprocessing.sizing
    sizes = {sizing.canvas(size): size for size in map(sizing.resized, _COMMON_SHAPES)}
    # cuDNN plans anew for each batch size. On a CPU that is cheap, and a run is not.
    for count in range(max_batch_size if on_gpu else 1, 0, -1):
        for canvas, size in sizes.items():
            yield [DecodedImage(np.zeros((*size, 3), np.uint8), size, size, canvas)] * count
