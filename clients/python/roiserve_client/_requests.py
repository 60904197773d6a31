"""Images and settings to messages."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator
from typing import Union

from roiserve_client._images import ImageLike, attach
from roiserve_client._options import MinScore, Options, request_fields
from roiserve_client.results import Result, read_outcome
from roiserve_common.errors import Error, invalid
from roiserve_common.limits import MAX_IMAGE_BYTES
from roiserve_common.proto import messages
from roiserve_common.protocol import REQUEST_ID_HEADER

_IMAGES_PER_CALL = 64


class Query:
    """What a call asks of each of its images."""

    def __init__(self, model: str | None, min_score: MinScore | None, options: Options) -> None:
        self._fields = {"model": model, **request_fields(min_score, options)}
        self.model, self.page = model, options.get("page")
        self._bgr, request_id = options.get("bgr", False), options.get("request_id")
        self.headers = {} if request_id is None else {REQUEST_ID_HEADER: str(request_id)}

    def without_page(self) -> Query:
        """For a page that has become an image of its own."""
        query = copy.copy(self)
        query._fields, query.page = self._fields | {"page": None}, None
        return query

    def request(self, image: ImageLike) -> messages.DetectRequest:
        request = messages.DetectRequest(**self._fields)
        attach(image, self._bgr, request)
        return request

    def request_or_error(self, image: ImageLike) -> messages.DetectRequest | Error:
        try:
            return self.request(image)
        except Error as error:
            return error


def require_several(images: object) -> None:
    shape = getattr(images, "__array_interface__", {}).get("shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    if is_one_array or isinstance(images, (str, os.PathLike, bytes, bytearray, memoryview)):
        raise invalid("this call takes several images; for one, use `detect`")


class Batch(list[Union[messages.DetectRequest, Error]]):
    """An image that cannot be sent keeps its place, as its error."""

    def message(self) -> messages.BatchDetectRequest:
        sendable = (request for request in self if not isinstance(request, Error))
        return messages.BatchDetectRequest(requests=sendable)

    def outcomes(
        self, response: messages.BatchDetectResponse, page: int | None
    ) -> list[Result | Error]:
        results = iter(response.results)
        return [
            request if isinstance(request, Error) else read_outcome(next(results), page)
            for request in self
        ]


def batches(query: Query, images: Iterable[ImageLike]) -> Iterator[Batch]:
    """Each is small enough for one call."""
    require_several(images)
    batch, total = Batch(), 0
    for request in map(query.request_or_error, images):
        size = 0 if isinstance(request, Error) else request.ByteSize()
        if batch and (len(batch) == _IMAGES_PER_CALL or total + size > MAX_IMAGE_BYTES):
            yield batch
            batch, total = Batch(), 0
        batch.append(request)
        total += size
    if batch:
        yield batch
