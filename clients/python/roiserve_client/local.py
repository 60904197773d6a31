"""The client of a model in this process, which `roiserve.load` returns. It is not public."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import NoReturn, Protocol

from roiserve_client._blocking_client import BlockingClient
from roiserve_client._images import ImageLike
from roiserve_client._requests import Query
from roiserve_client.results import Model, Result, read_models, read_outcome
from roiserve_common.errors import Error
from roiserve_common.proto import messages


class Backend(Protocol):
    """Answers the API's messages, with no network between."""

    def detect(
        self, request: messages.DetectRequest, timeout: float | None, headers: Mapping[str, str]
    ) -> messages.DetectResult: ...

    def list_models(self) -> messages.ListModelsResponse: ...

    def close(self) -> None: ...


class LocalClient(BlockingClient):
    """A model in this process. Threads may share it. A failed call raises `Error`."""

    _is_local = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._close = weakref.finalize(self, backend.close)  # dropping it frees the model too
        self._close.atexit = False

    def list_models(self, timeout: float | None = None) -> list[Model]:
        """A list of the one model."""
        return read_models(self._backend.list_models())

    def close(self) -> None:
        self._close()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a loaded model cannot be sent to another process; load it in each one")

    def _detect_image(self, query: Query, image: ImageLike, timeout: float | None) -> Result:
        reply = self._backend.detect(query.request(image), timeout, query.headers)
        result = read_outcome(reply, query.page)
        if isinstance(result, Error):
            raise result
        return result
