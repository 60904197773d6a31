"""The blocking client."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

import grpc
from typing_extensions import Unpack

from roiserve_client._blocking_client import BlockingClient
from roiserve_client._connection import Connection
from roiserve_client._images import ImageLike
from roiserve_client._options import MinScore, Options
from roiserve_client._pending_frames import READ_AHEAD, PendingFrames, require_read_ahead
from roiserve_client._requests import Query, batches, require_several
from roiserve_client.results import Model, Result, read_models, read_result
from roiserve_common.errors import Error
from roiserve_common.proto import messages


class Client(Connection, BlockingClient):
    """A connection to a server. Threads may share it. A failed call raises `Error`."""

    _library = grpc

    def detect_batch(
        self,
        images: Iterable[ImageLike],
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Result | Error]:
        """`detect` for each image, in one call for every 64 images or 64 MiB.

        An image that fails has its `Error` in its place.
        """
        outcomes = []
        query = Query(model, min_score, options)
        for batch in batches(query, images):
            response = self._call("batch_detect", batch.message(), timeout, query)
            outcomes += batch.outcomes(response, query.page)
        return outcomes

    def detect_stream(
        self,
        images: Iterable[ImageLike],
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        *,
        read_ahead: int = READ_AHEAD,
        **options: Unpack[Options],
    ) -> Iterator[Result | Error]:
        """Yields each frame's result or `Error`, in order. `timeout` is for the whole stream.

        A thread reads `images`, at most `read_ahead` frames ahead of the results. More give fuller
        batches, and 1 gives a live camera the freshest answers. If the server goes away, the stream
        reconnects, and sends the unanswered frames again. If the stream is left early, that thread
        still takes the frame that it was waiting for.
        """
        require_several(images)
        require_read_ahead(read_ahead)
        query = Query(model, min_score, options)
        frames = PendingFrames()
        slots, abandoned, source = threading.Semaphore(read_ahead), threading.Event(), iter(images)

        def feed() -> None:
            try:
                while slots.acquire() and not abandoned.is_set():
                    frames.add(query.request_or_error(next(source)))
            except StopIteration:
                pass
            except BaseException as error:
                frames.source_error = error
            frames.end()

        threading.Thread(target=feed, name="roiserve frames", daemon=True).start()
        try:
            for response in self._responses(
                query, frames, math.inf if timeout is None else timeout
            ):
                yield frames.answer(response, query.page)
                slots.release()
        finally:
            abandoned.set()
            slots.release()
        if frames.source_error:
            raise frames.source_error

    def list_models(self, timeout: float | None = None) -> list[Model]:
        """The server's models. The default one comes first, if there is one."""
        return read_models(self._call("list_models", messages.ListModelsRequest(), timeout))

    def close(self) -> None:
        for channel in self._pool.closing():
            channel.close()

    def _detect_image(self, query: Query, image: ImageLike, timeout: float | None) -> Result:
        return read_result(self._call("detect", query.request(image), timeout, query), query.page)

    def _call(
        self, method: str, request: object, timeout: float | None, query: Query | None = None
    ) -> Any:
        retries = self._retries(timeout)
        while True:
            try:
                with self._pool.least_busy() as channel:
                    call, metadata = getattr(channel, method), self._metadata_for(query)
                    reply = call(request, timeout=retries.timeout, metadata=metadata)
            except grpc.RpcError as error:
                time.sleep(retries.pause_after(error))
            else:
                self._pool.learn(channel, reply)
                return reply

    def _responses(
        self, query: Query, frames: PendingFrames, timeout: float
    ) -> Iterator[messages.StreamDetectResponse]:
        retries, metadata = self._retries(timeout), self._metadata_for(query)
        while True:
            outbox: SimpleQueue[messages.StreamDetectRequest | None] = SimpleQueue()
            frames.send_to(outbox.put)
            requests = iter(outbox.get, None)
            busy = ExitStack()
            channel = busy.enter_context(self._pool.least_busy())
            call = channel.stream_detect(requests, timeout=retries.timeout, metadata=metadata)
            try:
                for response in call:
                    self._pool.learn(channel, response)
                    retries.made_progress()
                    retries.retry_for = self._stream_retry_for
                    yield response
                return
            except grpc.RpcError as error:
                time.sleep(retries.pause_after(error))
            finally:
                call.cancel()
                outbox.put(None)
                busy.close()
