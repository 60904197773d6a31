"""The asyncio client. Reading and encoding images never block the event loop."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import grpc
from typing_extensions import Self, Unpack

from roiserve_client._connection import Connection
from roiserve_client._folders import FolderRun
from roiserve_client._images import ImageLike, as_pdf
from roiserve_client._options import MinScore, Options
from roiserve_client._pdf import is_pdf
from roiserve_client._pending_frames import READ_AHEAD, PendingFrames, require_read_ahead
from roiserve_client._requests import Query, batches, require_several
from roiserve_client.results import Model, Result, find_model, read_models, read_result
from roiserve_common.credentials import File
from roiserve_common.errors import Error
from roiserve_common.image_files import find_images
from roiserve_common.proto import messages
from roiserve_common.tiff_pages import is_tiff

_END: Any = object()
_PROBE_SECONDS = 5


class AsyncClient(Connection):
    """`Client`, for asyncio. Make it inside the event loop that will use it."""

    _library = grpc.aio

    async def detect(
        self,
        image: ImageLike,
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """As `Client.detect`."""
        query = Query(model, min_score, options)
        is_image = isinstance(image, bytes) and not is_pdf(image)  # which needs no thread to tell
        if not is_image and (pdf := await asyncio.to_thread(as_pdf, image)):
            served = find_model(model, await self.list_models(timeout))
            page = await asyncio.to_thread(pdf.render_for, query.page, served, options.get("tile"))
            return page.annotate(
                await self._detect_image(query.without_page(), page.image, timeout)
            )
        return await self._detect_image(query, image, timeout)

    async def detect_batch(
        self,
        images: Iterable[ImageLike],
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Result | Error]:
        """As `Client.detect_batch`."""
        outcomes = []
        query = Query(model, min_score, options)
        async for batch in _in_threads(batches(query, images)):
            response = await self._call("batch_detect", batch.message(), timeout, query)
            outcomes += batch.outcomes(response, query.page)
        return outcomes

    async def detect_stream(
        self,
        images: Iterable[ImageLike] | AsyncIterable[ImageLike],
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        *,
        read_ahead: int = READ_AHEAD,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Result | Error, None]:
        """As `Client.detect_stream`, for `async for`. `images` may be asynchronous too."""
        require_several(images)
        require_read_ahead(read_ahead)
        query = Query(model, min_score, options)
        frames = PendingFrames()
        slots = asyncio.Semaphore(read_ahead)
        source = images.__aiter__() if isinstance(images, AsyncIterable) else _in_threads(images)

        async def feed() -> None:
            try:
                while await slots.acquire():
                    image = await source.__anext__()
                    frames.add(await asyncio.to_thread(query.request_or_error, image))
            except StopAsyncIteration:
                pass
            except BaseException as error:  # a source may raise `CancelledError` of its own
                frames.source_error = error
            frames.end()

        feeding = asyncio.create_task(feed())
        responses = self._responses(query, frames, math.inf if timeout is None else timeout)
        try:
            async for response in responses:
                yield frames.answer(response, query.page)
                slots.release()
        finally:
            feeding.cancel()
            await responses.aclose()
        if frames.source_error:
            raise frames.source_error

    async def detect_folder(
        self,
        folder: File | Iterable[File],
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        *,
        concurrency: int = 16,
        progress: bool = True,
        coco: File | None = None,
        annotations: File | None = None,
        **options: Unpack[Options],
    ) -> dict[Path, Result | Error]:
        """As `Client.detect_folder`."""
        query = Query(model, min_score, options)
        images = await asyncio.to_thread(find_images, folder)
        served = find_model(model, await self.list_models(timeout))
        run = await asyncio.to_thread(FolderRun, images, served, progress, coco, annotations)
        waiting = iter(images)

        async def caller() -> None:
            for image in waiting:
                try:
                    run.record(
                        image, run.no_server or await self._detect_image(query, image, timeout)
                    )
                except Error as error:
                    run.record(image, error)

        with run.bar:
            await asyncio.gather(*(caller() for _ in range(max(1, concurrency))))
        return await asyncio.to_thread(run.finish)

    async def list_models(self, timeout: float | None = None) -> list[Model]:
        """As `Client.list_models`."""
        request = messages.ListModelsRequest()
        return read_models(await self._call("list_models", request, timeout))

    async def close(self) -> None:
        for channel in self._pool.closing():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _detect_image(self, query: Query, image: ImageLike, timeout: float | None) -> Result:
        if isinstance(image, bytes) and not is_tiff(image):  # a TIFF's page may need compressing
            request = query.request(image)
        else:
            request = await asyncio.to_thread(query.request, image)
        return read_result(await self._call("detect", request, timeout, query), query.page)

    async def _call(
        self, method: str, request: object, timeout: float | None, query: Query | None = None
    ) -> Any:
        retries = self._retries(timeout)
        while True:
            try:
                with self._pool.least_busy() as channel:
                    call, metadata = getattr(channel, method), self._metadata_for(query)
                    reply = await call(request, timeout=retries.timeout, metadata=metadata)
            except grpc.RpcError as error:
                await asyncio.sleep(retries.pause_after(error))
            else:
                self._pool.learn(channel, reply)
                return reply

    async def _responses(
        self, query: Query, frames: PendingFrames, timeout: float
    ) -> AsyncGenerator[messages.StreamDetectResponse, None]:
        retries, metadata = self._retries(timeout), self._metadata_for(query)
        while True:
            outbox: asyncio.Queue[messages.StreamDetectRequest | None] = asyncio.Queue()
            frames.send_to(outbox.put_nowait)
            busy = ExitStack()
            channel = busy.enter_context(self._pool.least_busy())
            call = channel.stream_detect(timeout=retries.timeout, metadata=metadata)
            writing = asyncio.create_task(_write(outbox, call))
            try:
                async for response in call:
                    self._pool.learn(channel, response)
                    retries.made_progress()
                    retries.retry_for = self._stream_retry_for
                    yield response
                return
            except grpc.RpcError as error:
                await asyncio.sleep(retries.pause_after(await self._true_cause(error)))
            finally:
                writing.cancel()
                call.cancel()
                busy.close()

    async def _true_cause(self, error: grpc.RpcError) -> grpc.RpcError:
        """Why a stream ended. grpc.aio hides that if a write meets a call that has just ended.

        A small call then tells whether the server refuses this client, as it would for a bad token.
        """
        if error.details() != "Internal error from Core":
            return error
        try:
            request = messages.ListModelsRequest()
            await self._pool.first.list_models(
                request, timeout=_PROBE_SECONDS, metadata=self._metadata
            )
        except grpc.RpcError as refusal:
            if refusal.code() is grpc.StatusCode.UNAUTHENTICATED:
                return refusal
        metadata, cause = grpc.aio.Metadata(), "the stream was closed"
        return grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, metadata, metadata, cause, None)


async def _write(outbox: asyncio.Queue[Any], call: Any) -> None:
    try:
        while (request := await outbox.get()) is not None:
            await call.write(request)
        await call.done_writing()
    except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        pass  # the call has ended, and its reader learns why


async def _in_threads(items: Iterable[Any]) -> AsyncIterator[Any]:
    source = iter(items)
    while (item := await asyncio.to_thread(next, source, _END)) is not _END:
        yield item
