"""What the server needs of anything that runs a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from roiserve.images.decoding import DecodedImage
from roiserve.models.detector import Found
from roiserve.models.spec import ModelSpec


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
