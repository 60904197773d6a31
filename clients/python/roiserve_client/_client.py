"""The blocking client and its asyncio twin."""

import asyncio
import re
from typing import Any, Self

import grpc

from roiserve_client._errors import explained
from roiserve_client._images import ImageLike, encoded
from roiserve_client._proto import SERVICE, messages
from roiserve_client._results import Model, Result, read_models, read_result

DEFAULT_TARGET = "localhost:50051"


def _channel_options(target: str) -> list[tuple[str, int]]:
    """gRPC would send even loopback calls through `https_proxy`."""
    loopback = re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", target)
    return [("grpc.enable_http_proxy", 0)] if loopback else []


class _Calls:
    def __init__(self, channel: Any) -> None:
        self.detect = channel.unary_unary(
            f"/{SERVICE}/Detect",
            messages.DetectRequest.SerializeToString,
            messages.DetectResponse.FromString,
        )
        self.list_models = channel.unary_unary(
            f"/{SERVICE}/ListModels",
            messages.ListModelsRequest.SerializeToString,
            messages.ListModelsResponse.FromString,
        )


class Client:
    """A connection to a server at "host:port". Threads may share it. Failures raise `Error`."""

    def __init__(self, target: str = DEFAULT_TARGET) -> None:
        self._target = target
        self._channel = grpc.insecure_channel(target, _channel_options(target))
        self._calls = _Calls(self._channel)

    def detect(
        self,
        image: ImageLike,
        model: str | None = None,
        min_score: float | None = None,
        timeout: float | None = None,
        *,
        max_boxes: int | None = None,
    ) -> Result:
        """Finds the objects in one image.

        Args:
            image: A path, a file's bytes, a PIL image, or a uint8 array [height, width, 3] in RGB.
            model: A name from `list_models`. By default, the first.
            min_score: Boxes that score less are left out. By default, 0.5.
            timeout: Seconds to wait for the answer.
            max_boxes: The most boxes to return. By default, the model's limit.
        """
        request = messages.DetectRequest(
            image=encoded(image), model=model, min_score=min_score, max_boxes=max_boxes
        )
        with explained(self._target):
            return read_result(self._calls.detect(request, timeout=timeout))

    def list_models(self, timeout: float | None = None) -> list[Model]:
        """The server's models. The first answers calls that name none."""
        with explained(self._target):
            return read_models(
                self._calls.list_models(messages.ListModelsRequest(), timeout=timeout)
            )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, for asyncio. Make it inside the event loop that will use it."""

    def __init__(self, target: str = DEFAULT_TARGET) -> None:
        self._target = target
        self._channel = grpc.aio.insecure_channel(target, _channel_options(target))
        self._calls = _Calls(self._channel)

    async def detect(
        self,
        image: ImageLike,
        model: str | None = None,
        min_score: float | None = None,
        timeout: float | None = None,
        *,
        max_boxes: int | None = None,
    ) -> Result:
        """As `Client.detect`. Reading and encoding the image do not block the event loop."""
        data = image if isinstance(image, bytes) else await asyncio.to_thread(encoded, image)
        request = messages.DetectRequest(
            image=data, model=model, min_score=min_score, max_boxes=max_boxes
        )
        with explained(self._target):
            return read_result(await self._calls.detect(request, timeout=timeout))

    async def list_models(self, timeout: float | None = None) -> list[Model]:
        """As `Client.list_models`."""
        with explained(self._target):
            call = self._calls.list_models(messages.ListModelsRequest(), timeout=timeout)
            return read_models(await call)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
