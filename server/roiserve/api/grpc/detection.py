"""Our own gRPC API, `roiserve.v1.DetectionService`."""

from collections import deque
from functools import partial
from typing import TypeGuard

import grpc

from roiserve.api.grpc.handlers import HandlerFactory, try_read
from roiserve.api.grpc.protobuf_parser import parse
from roiserve.api.messages import (
    describe_models,
    read_request,
    to_detect_response,
    to_detect_result,
)
from roiserve.core.errors import Code, RequestError
from roiserve.core.requests import Call, Request
from roiserve.core.results import Failure
from roiserve.service.streams import answer_batch
from roiserve_common.proto import SERVICE, messages

_MAX_BATCH_IMAGES = 256


def detection_service(handlers: HandlerFactory) -> grpc.GenericRpcHandler:
    service = handlers.service
    detect = partial(service.detect, encode=to_detect_response)

    async def detect_batch(
        call: Call, requests: deque[Request | Failure]
    ) -> messages.BatchDetectResponse | Failure:
        replies = await answer_batch(service, call, requests, to_detect_response)
        for reply in replies:
            if _is_unavailable(reply):
                return reply
        return messages.BatchDetectResponse(results=map(to_detect_result, replies))

    async def detect_frame(
        call: Call, request: Request | Failure
    ) -> messages.StreamDetectResponse | Failure:
        reply = await detect(call, request)
        if _is_unavailable(reply):
            return reply
        return messages.StreamDetectResponse(result=to_detect_result(reply))

    def list_models(_: messages.ListModelsRequest) -> messages.ListModelsResponse:
        return messages.ListModelsResponse(models=describe_models(service))

    methods = {
        "Detect": handlers.unary(_read_single, detect),
        "BatchDetect": handlers.unary(_read_batch, detect_batch),
        "StreamDetect": handlers.stream(
            partial(try_read, _read_frame), detect_frame, lambda request: request
        ),
        "ListModels": handlers.lookup(messages.ListModelsRequest, list_models),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


def _is_unavailable(reply: object) -> TypeGuard[Failure]:
    """Whether a failure is the server's and not the image's. The caller then tries it all again."""
    return isinstance(reply, Failure) and reply.code is Code.UNAVAILABLE


def _read_single(data: bytes) -> Request:
    return read_request(parse(messages.DetectRequest, data))


def _read_frame(data: bytes) -> Request:
    return read_request(parse(messages.StreamDetectRequest, data).request)


def _read_batch(data: bytes) -> deque[Request | Failure]:
    requests = parse(messages.BatchDetectRequest, data).requests
    if len(requests) > _MAX_BATCH_IMAGES:
        raise RequestError(f"a batch has at most {_MAX_BATCH_IMAGES} images, not {len(requests)}")
    return deque(try_read(read_request, request) for request in requests)
