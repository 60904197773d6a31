"""Images and settings to messages."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral

from roiserve_client._errors import REQUEST_ID_HEADER, Error, invalid
from roiserve_client._images import MAX_BYTES, ImageLike, attach
from roiserve_client._proto import messages
from roiserve_client._results import Result, read_outcome

_IMAGES_PER_CALL = 64
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")


@dataclass
class Query:
    """What a call asks of each of its images."""

    model: str | None
    min_score: float | None
    max_boxes: int | None
    labels: Collection[str] | None
    bgr: bool
    request_id: str | None = None
    boxes_only: bool = False
    tile: int | None = None

    def __post_init__(self) -> None:
        if self.request_id is not None and not _PLAIN_ID.fullmatch(str(self.request_id)):
            raise invalid("request_id must be 1 to 64 letters, digits, dots, dashes or underscores")
        for name, count in (("max_boxes", self.max_boxes), ("tile", self.tile)):
            if count is not None and not (isinstance(count, Integral) and abs(count) < 1 << 31):
                raise invalid(f"{name} must be a whole number that fits 32 bits, not {count!r}")
        if self.labels is not None:
            self.labels = [self.labels] if isinstance(self.labels, str) else list(self.labels)
            if not self.labels:
                raise invalid("labels is empty; to look for every class, pass None")

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.request_id is None else {REQUEST_ID_HEADER: str(self.request_id)}

    def request(self, image: ImageLike) -> messages.DetectRequest:
        request = messages.DetectRequest(
            model=self.model,
            min_score=self.min_score,
            max_boxes=self.max_boxes,
            labels=self.labels,
            boxes_only=self.boxes_only,
            tile=self.tile,
        )
        attach(image, self.bgr, request)
        return request

    def request_or_error(self, image: ImageLike) -> messages.DetectRequest | Error:
        try:
            return self.request(image)
        except Error as error:
            return error


def require_several(images: object) -> None:
    shape = getattr(images, "__array_interface__", {}).get("shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    if is_one_array or isinstance(images, str | os.PathLike | bytes | bytearray | memoryview):
        raise invalid("this call takes several images; for one, use `detect`")


class Batch(list[messages.DetectRequest | Error]):
    """An image that cannot be sent keeps its place, as its error."""

    def message(self) -> messages.BatchDetectRequest:
        sendable = (one for one in self if not isinstance(one, Error))
        return messages.BatchDetectRequest(requests=sendable)

    def outcomes(self, response: messages.BatchDetectResponse) -> list[Result | Error]:
        results = iter(response.results)
        return [one if isinstance(one, Error) else read_outcome(next(results)) for one in self]


def batches(query: Query, images: Iterable[ImageLike]) -> Iterator[Batch]:
    """Each is small enough for one call."""
    require_several(images)
    batch, total = Batch(), 0
    for request in map(query.request_or_error, images):
        size = 0 if isinstance(request, Error) else request.ByteSize()
        if batch and (len(batch) == _IMAGES_PER_CALL or total + size > MAX_BYTES):
            yield batch
            batch, total = Batch(), 0
        batch.append(request)
        total += size
    if batch:
        yield batch
