"""Makes gRPC method handlers of plain functions: unary calls, lookups and streams."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from roiserve.api.grpc.protobuf_parser import parse
from roiserve.api.grpc.upload_meter import Context, GrpcUpload, UploadMeter
from roiserve.core.errors import Refusal, RequestError, UploadError
from roiserve.core.requests import Call, Request
from roiserve.core.results import Failure
from roiserve.service.service import Service
from roiserve.service.streams import answer_stream
from roiserve_common.protocol import REQUEST_ID_HEADER

# Messages cross it as bytes, and are parsed here, so that an invalid one gets its status code.
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
_Message = TypeVar("_Message", bound=Message)
_Parsed = TypeVar("_Parsed")


def try_read(read: Callable[..., _Parsed], *arguments: Any) -> _Parsed | Failure:
    """What `read` returns, or else its error as a value."""
    try:
        return read(*arguments)
    except Exception as error:
        return Failure.from_error(error)


async def abort(context: Context, failure: Failure) -> None:
    """Ends a call with a failure's status. Its handler should then return."""
    try:
        await context.abort(grpc.StatusCode[failure.code.name], failure.cause)
    except grpc.aio.AbortError as error:
        # The call keeps this error. With a traceback that is a cycle, which would hold the bytes
        # that gRPC has buffered for the call until the next full collection.
        error.__traceback__ = None


class HandlerFactory:
    """Makes every method of the port, so that no message escapes the bound on uploads."""

    def __init__(self, service: Service) -> None:
        self.service, self._meter = service, UploadMeter(service.uploads)

    def open_call(self, context: Context) -> Call:
        headers = dict(context.invocation_metadata() or ())
        call = self.service.open_call(context.peer(), headers, context.time_remaining())
        context.set_trailing_metadata(((REQUEST_ID_HEADER, call.id),))
        return call

    def unary(
        self,
        read: Callable[[bytes], _Parsed],
        answer: Callable[[Call, _Parsed], Awaitable[Message | Failure]],
    ) -> Handler:
        """The handler of a call with one message, which `read` parses and `answer` replies to.

        On the wire, a unary call is a stream of one. Read as a stream, its message is not kept by
        gRPC, where admission could not count it.
        """

        async def read_message(context: Context) -> _Parsed:
            return read(await self._read_only_message(context))

        async def respond(context: Context) -> Message | Failure:
            call = self.open_call(context)
            parsed = await self.service.receive(call, read_message(context))
            return parsed if isinstance(parsed, Failure) else await answer(call, parsed)

        return _unary_handler(respond)

    def lookup(
        self, message_type: type[_Message], answer: Callable[[_Message], Message]
    ) -> Handler:
        """The handler of a unary call that only asks about the server, and so is not counted."""

        async def respond(context: Context) -> Message | Failure:
            self.open_call(context)
            try:
                return answer(parse(message_type, await self._read_only_message(context)))
            except Exception as error:
                return Failure.from_error(error)

        return _unary_handler(respond)

    def metadata_stream_handler(
        self,
        message_type: type[_Message],
        answer: Callable[[AsyncIterator[_Message]], AsyncIterator[Message]],
    ) -> Handler:
        """The handler of a stream that only asks about the server. Draining does not wait."""

        async def read_messages(upload: GrpcUpload) -> AsyncIterator[_Message]:
            while (data := await upload.read()) is not None:
                yield parse(message_type, data)

        async def handle(_: Any, context: Context) -> None:
            try:
                with GrpcUpload(self._meter, context, is_stream=True) as upload:
                    async for reply in answer(read_messages(upload)):
                        await context.write(reply.SerializeToString())
                return
            except Refusal as refusal:
                failure = Failure.from_error(refusal)
            await abort(context, failure)

        return grpc.stream_stream_rpc_method_handler(handle)

    def stream(
        self,
        read: Callable[[bytes], _Parsed],
        answer: Callable[[Call, _Parsed], Coroutine[Any, Any, Message | Failure]],
        get_request: Callable[[_Parsed], Request | Failure],
    ) -> Handler:
        """The handler of a stream, whose messages are each read and answered as in `unary`.

        Neither function may raise. A `Failure` from `answer` ends the stream.
        """

        async def run(context: Context, call: Call) -> Failure | None:
            async def read_next() -> _Parsed | None:
                data = await upload.read()
                return None if data is None else read(data)

            async def write(reply: Message) -> None:
                await context.write(reply.SerializeToString())

            try:
                with GrpcUpload(self._meter, context, is_stream=True) as upload:
                    return await answer_stream(
                        self.service,
                        call,
                        read=read_next,
                        get_request=get_request,
                        answer=answer,
                        write=write,
                    )
            except UploadError as error:
                return self.service.record_failure(call, Failure.from_error(error))

        async def handle(_: Any, context: Context) -> None:
            try:
                if failure := await run(context, self.open_call(context)):
                    await abort(context, failure)
            except* grpc.aio.BaseError:
                pass  # the call has its status, or its caller has left

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _read_only_message(self, context: Context) -> bytes:
        with GrpcUpload(self._meter, context) as upload:
            data = await upload.read()
        if data is None:
            raise RequestError("the call has no message")
        return data


def _unary_handler(respond: Callable[[Context], Awaitable[Message | Failure]]) -> Handler:
    async def handle(_: Any, context: Context) -> bytes:
        reply = await respond(context)
        if isinstance(reply, Failure):
            await abort(context, reply)
            return b""
        return reply.SerializeToString()

    return grpc.stream_unary_rpc_method_handler(handle)
