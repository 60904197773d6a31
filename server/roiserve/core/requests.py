"""What a caller asks, in no protocol's terms, and the record that is kept of each request."""

import math
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from roiserve.core.images import ImageSource, RawImage, Size

MAX_FIELDS, MAX_NON_IMAGE_BYTES = 30_000, 1 << 20
"""For a message or a JSON body. Two bytes make a field, which takes a hundred once it is parsed."""


class Options(NamedTuple):
    """Which objects a caller wants, and how soon. None takes the model's default.

    The fields have the names of `DetectRequest`'s, and every protocol fills them by name.
    """

    min_score: float | None = None
    class_min_scores: Mapping[str, float] = MappingProxyType({})
    """By label. `min_score` holds for the other classes."""
    max_boxes: int | None = None
    labels: frozenset[str] = frozenset()
    """Empty means all."""
    queue_timeout: float = math.inf
    """Seconds after which the image is not worth starting. It never interrupts one that has."""
    boxes_only: bool = False
    """Whether to leave out the masks and keypoints of a model that has them."""
    tile: int | None = None
    """The pixels that a tile's longer side spans. Zero runs the image whole."""
    page: int | None = None
    bands: tuple[int, ...] = ()
    range: tuple[float, ...] = ()
    """These three become `DecodeOptions`. Empty takes the model's default."""
    polygons: bool = False
    """Whether to trace the masks' outlines. Only our own HTTP API can carry them."""


class Request(NamedTuple):
    """One image, and what is wanted of it."""

    image: ImageSource
    model: str = ""
    """Empty means the server's first."""
    options: Options = Options()

    @property
    def image_bytes(self) -> int:
        return len(self.image.data if isinstance(self.image, RawImage) else self.image)


@dataclass(slots=True)
class Call:
    """The one record of a request, from its arrival to its reply.

    The metrics, the log and traces read it. Times are by `time.monotonic`.
    """

    id: str
    arrived: float
    deadline: float
    """When the caller stops waiting."""
    caller: Hashable
    """Whose turns it takes: its connection's, or its stream's or batch's."""
    headers: Mapping[str, object]
    model: str = ""
    """Set once the model is known to exist, since a caller's text must not label a metric."""
    model_version: str = ""
    image_bytes: int = 0
    image_size: Size | None = None
    """Set once it is known."""
    spans: dict[str, float] = field(default_factory=dict)
    """The seconds that it has spent in each stage."""
    span_starts: dict[str, float] = field(default_factory=dict)
    """When it entered each stage that it timed itself. The engine's follow those directly."""

    def child_context(self, caller: Hashable) -> "Call":
        """The record of one image in a batch or a stream, with the same id and deadline."""
        return Call(self.id, time.monotonic(), self.deadline, caller, self.headers)

    def add_span(self, stage: str, seconds: float) -> None:
        self.spans[stage] = self.spans.get(stage, 0.0) + seconds

    @contextmanager
    def span(self, stage: str) -> Iterator[None]:
        started = self.span_starts[stage] = time.monotonic()
        try:
            yield
        finally:
            self.add_span(stage, time.monotonic() - started)
