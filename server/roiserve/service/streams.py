"""Backpressure: the images of a batch or stream wait for each other, and never fill the queue."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar

from roiserve.core.errors import Code
from roiserve.core.requests import Call, Request
from roiserve.core.results import Failure, Result
from roiserve.service.admission import STREAM_FRACTION
from roiserve.service.service import Service

STREAM_WINDOW = 16
_BATCH_WINDOW = 64
_STOPPING = Failure(Code.UNAVAILABLE, "the server is stopping")
_Message = TypeVar("_Message")
_Reply = TypeVar("_Reply")


class _ImageTasks(Generic[_Reply]):
    """Starts a task for each image. Together they are one caller, and so take one turn."""

    def __init__(self, service: Service, call: Call, tasks: asyncio.TaskGroup) -> None:
        self._uploads, self._call, self._tasks = service.uploads, call, tasks
        self._caller = (os.getpid(), id(self))
        self.unfinished: set[asyncio.Task[_Reply]] = set()

    def next_call(self) -> Call:
        return self._call.child_context(self._caller)

    def start(self, answer: Coroutine[Any, Any, _Reply]) -> asyncio.Task[_Reply]:
        task = self._tasks.create_task(answer)
        self.unfinished.add(task)
        task.add_done_callback(self.unfinished.discard)
        return task

    async def wait_until(self, condition: Callable[[], bool], held_bytes: int = 0) -> None:
        """Waits for earlier images to finish, until the condition holds or none is left.

        It does not wait if the server has no room for the bytes that would be held meanwhile.
        """
        await asyncio.sleep(0)  # so that the image that was started last is counted in its queue
        if condition() or not self._uploads.has_room_to_wait(held_bytes):
            return
        with self._uploads.waiting(held_bytes):
            while self.unfinished and not condition():
                await asyncio.wait(self.unfinished, return_when=asyncio.FIRST_COMPLETED)


async def answer_batch(
    service: Service,
    call: Call,
    requests: deque[Request | Failure],
    encode: Callable[[Result], _Reply],
) -> list[_Reply | Failure]:
    """Answers each image of a batch. It empties `requests`, to free each image with its reply."""

    def may_start_next() -> bool:
        capacity_request = service.capacity_request(requests[0])
        return not capacity_request or (
            len(images.unfinished) < _BATCH_WINDOW and capacity_request.fits(STREAM_FRACTION)
        )

    replies, bytes_left = [], sum(map(_image_bytes, requests))
    async with asyncio.TaskGroup() as tasks:
        images = _ImageTasks[_Reply | Failure](service, call, tasks)
        while requests:
            await images.wait_until(may_start_next, bytes_left)
            bytes_left -= _image_bytes(requests[0])
            replies.append(images.start(service.detect(images.next_call(), requests[0], encode)))
            requests.popleft()
    return [reply.result() for reply in replies]


def _image_bytes(request: Request | Failure) -> int:
    return request.image_bytes if isinstance(request, Request) else 0


async def answer_stream(
    service: Service,
    call: Call,
    *,
    read: Callable[[], Awaitable[_Message | None]],
    get_request: Callable[[_Message], Request | Failure],
    answer: Callable[[Call, _Message], Coroutine[Any, Any, _Reply | Failure]],
    write: Callable[[_Reply], Awaitable[None]],
) -> Failure | None:
    """Answers a stream's frames side by side, and writes the replies in order.

    It reads at most `STREAM_WINDOW` frames ahead of its writes, and one at a time once the queue is
    half full. Returns why the stream ended early, if it did: draining, or a failed `answer`.
    """
    window = asyncio.Semaphore(STREAM_WINDOW)
    in_order: asyncio.Queue[asyncio.Task[_Reply | Failure] | None] = asyncio.Queue()

    async def read_frame() -> bool:
        await window.acquire()
        if (message := await read()) is None:
            return False
        capacity_request = service.capacity_request(get_request(message))
        if capacity_request and not capacity_request.fits():
            await images.wait_until(capacity_request.fits, capacity_request.payload_bytes)
        in_order.put_nowait(images.start(answer(images.next_call(), message)))
        del message  # a waiting stream must not hold its last frame
        if capacity_request:  # the next frame is likely to need the same
            await images.wait_until(partial(capacity_request.fits, STREAM_FRACTION))
            if not capacity_request.fits(STREAM_FRACTION):
                await capacity_request.admission.wait_for_release()
        return True

    async def read_frames() -> None:
        while await read_frame():
            pass

    async with asyncio.TaskGroup() as tasks:
        images = _ImageTasks[_Reply | Failure](service, call, tasks)
        reader, closed = tasks.create_task(read_frames()), tasks.create_task(service.closing.wait())
        reader.add_done_callback(lambda _: in_order.put_nowait(None))
        closed.add_done_callback(lambda _: reader.cancel())
        while task := await in_order.get():
            if isinstance(reply := await task, Failure):
                for other in (reader, closed, *images.unfinished):
                    other.cancel()
                return reply
            await write(reply)
            window.release()
        closed.cancel()
    return _STOPPING if reader.cancelled() else None
