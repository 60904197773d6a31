"""One HTTP connection: uvicorn's protocol, with bounds on all that a caller can make it hold.

By itself, uvicorn buffers headers of any size, parses every pipelined request at once, keeps an
unread reply for ever, and drops the body of a request that offers to upgrade. It also lets a
request run on after its caller has left. Here that cancels its task, as in gRPC.
"""

import asyncio
import socket
from collections import deque
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from roiserve.api.connections import IdleConnections
from roiserve.service.uploads import NEGLIGIBLE_BYTES, Upload, UploadBudget

_IDLE_TICKS = 75  # longer than a proxy keeps an idle connection, so that it closes first
_MAX_HEADER_BYTES, _MAX_HEADERS = 1 << 16, 256
_PARSE_STEP_BYTES = 1 << 12
_WRITE_STEP_BYTES = 1 << 16
_MAX_UNTHROTTLED_PIPELINE, _PACE_SECONDS = 8, 0.001
_PARSED_REQUEST_BYTES = 1 << 12  # about what uvicorn's objects take for each


class _HoldableFlowControl(FlowControl):
    """Flow control that can be held, since uvicorn resumes reading whenever a request reads."""

    _is_held = False

    def hold(self, is_held: bool) -> None:
        was_held, self._is_held = self._is_held, is_held
        if is_held:
            self.pause_reading()
        elif was_held:
            self.resume_reading()

    def resume_reading(self) -> None:
        if not self._is_held:
            super().resume_reading()


class _ConnectionBuffers(Upload):
    """The bytes that a connection holds outside any request's body. Shedding them closes it."""

    def __init__(self, uploads: UploadBudget, transport: asyncio.Transport) -> None:
        super().__init__(uploads)
        self._transport = transport

    def resize(self, size: int) -> None:
        self.bytes, self.idle_ticks = size, 0
        if size > NEGLIGIBLE_BYTES:
            self._budget.add(self)
        else:
            self._budget.discard(self)

    def interrupt(self, error: Exception) -> None:
        self._transport.abort()


class HttpProtocol(HttpToolsProtocol):
    """Backpressure: reads no further than it has answered, nor answers further than is read."""

    flow: _HoldableFlowControl

    def __init__(
        self,
        server: uvicorn.Server,
        uploads: UploadBudget,
        connection: socket.socket,
        idle: IdleConnections,
    ) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self.closed = asyncio.Event()
        self._uvicorn = server
        self._uploads, self._socket, self._idle = uploads, connection, idle
        self._application, self.app = self.app, self._answer
        self._unanswered = deque[RequestResponseCycle]()
        self._running: asyncio.Task[Any] | None = None
        self._unparsed = b""
        self._header_bytes = self._body_bytes_remaining = self._reply_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(_WRITE_STEP_BYTES)
        self.flow = _HoldableFlowControl(transport)
        self._backlog = _ConnectionBuffers(self._uploads, transport)
        if self._uvicorn.should_exit:  # the drain has passed it over, as during a TLS handshake
            self.shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the newest, which may not be running
            cycle.disconnected = True
        if self._running:
            self._running.cancel()
        super().connection_lost(exc)
        self._unanswered.clear()
        self.pipeline.clear()
        self._unparsed = b""
        self._backlog.resize(0)
        self.closed.set()

    # Reading.

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        self._parse()
        is_progress = bool(self._unanswered)  # a trickle of headers is none
        self._update_idle_timer_and_bytes(is_progress)

    def _parse(self) -> None:
        """Feeds the parser in steps, and stops reading once a request has to wait for another."""
        rest = memoryview(self._unparsed)
        while rest and not self.pipeline and not self.transport.is_closing():
            step = rest[: self._body_bytes_remaining + _PARSE_STEP_BYTES]
            self._header_bytes += len(step)
            try:
                self.parser.feed_data(step)
                rest = rest[len(step) :]
            except httptools.HttpParserUpgrade as upgrade:
                rest = memoryview(self._decline_upgrade() + rest[upgrade.args[0] :])
            except httptools.HttpParserError:
                self.send_400_response("The request is not valid HTTP/1.1.")
            else:
                self._limit_headers()
        self._unparsed = bytes(rest)
        if not self.transport.is_closing():
            self.flow.hold(bool(rest))

    def _limit_headers(self) -> None:
        if self._header_bytes > _MAX_HEADER_BYTES or len(self.headers or ()) > _MAX_HEADERS:
            limits = f"{_MAX_HEADER_BYTES:,} bytes or {_MAX_HEADERS} lines"
            self.send_400_response(f"The headers are over {limits}.")

    def _decline_upgrade(self) -> bytes:
        """The request's head without its offer, to parse again, since the body was skipped."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self.send_400_response("This server is not a proxy.")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has
        self._header_bytes = 0
        headers = (b"%s:%s" % header for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join([b"%s %s HTTP/%s" % (method, self.url, version), *headers, b"\r\n"])

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = 0
            self._body_bytes_remaining = int(dict(self.headers).get(b"content-length", 0))
            super().on_headers_complete()
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._body_bytes_remaining = max(0, self._body_bytes_remaining - len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    # Writing.

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        """The application. It starts once earlier replies have left, and writes in steps."""

        async def send_in_steps(message: dict[str, Any]) -> None:
            body = message.get("body", b"")
            if len(body) > _WRITE_STEP_BYTES:
                self._reply_bytes = len(body)
                for start in range(0, len(body), _WRITE_STEP_BYTES):
                    step = body[start : start + _WRITE_STEP_BYTES]
                    await send(message | {"body": step, "more_body": True})
                message = message | {"body": b""}
            await send(message)

        if self.closed.is_set():
            return
        self._running = asyncio.current_task()
        try:
            if self.flow.write_paused:
                await self.flow.drain()
            if len(self.pipeline) > _MAX_UNTHROTTLED_PIPELINE:
                await asyncio.sleep(_PACE_SECONDS)  # or one connection would keep the loop busy
            await self._application(scope, receive, send_in_steps)
        except asyncio.CancelledError:
            if not self.closed.is_set():
                raise

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self._running, self._reply_bytes = None, 0
        if self.pipeline:
            super().on_response_complete()  # which starts the next, or else a timer of its own
        elif not self.transport.is_closing():
            self.flow.resume_reading()
        if self._unparsed and not self.pipeline:
            self._parse()
        self._update_idle_timer_and_bytes()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_idle_timer_and_bytes()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_idle_timer_and_bytes()

    # Accounting.

    def _update_idle_timer_and_bytes(self, is_progress: bool = True) -> None:
        """Counts the bytes that are held, and runs the idle timeout while the caller is awaited."""
        if self.closed.is_set():
            return
        is_unread = self.flow.write_paused
        is_working = self._unanswered and not self._unanswered[0].more_body and not is_unread
        if is_working:
            self._idle.discard(self._socket)
        elif is_progress:
            self._idle.add(self._socket, _IDLE_TICKS)

        unsent = self._reply_bytes + self.transport.get_write_buffer_size() if is_unread else 0
        queued = len(self._unparsed) + _PARSED_REQUEST_BYTES * len(self.pipeline)
        self._backlog.is_waiting_for_client = not is_working
        self._backlog.resize(self._header_bytes + queued + unsent)
