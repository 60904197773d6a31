"""gRPC's two standard services: health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from roiserve.api.grpc.handlers import Handlers
from roiserve.api.grpc.open_inference import inference_pb2
from roiserve.core.errors import UnknownModelError, quoted
from roiserve_common.proto import messages

HEALTH_SERVICE = health.SERVICE_NAME
_MAX_NAME_LENGTH = 1024  # a watch holds its name for as long as it lasts
_Question = health_pb2.HealthCheckRequest
_Answer = health_pb2.HealthCheckResponse


def health_service(handlers: Handlers, apis: Sequence[str]) -> grpc.GenericRpcHandler:
    """Gives the service's readiness under each model's name, each API's, and no name."""
    service, changed = handlers.service, asyncio.Event()

    def wake_watchers() -> None:
        changed.set()
        changed.clear()

    def status_of(name: str) -> _Answer:
        if name not in ("", *apis, *service.scheduler.model_names):
            return _Answer(status=_Answer.SERVICE_UNKNOWN)
        return _Answer(status=_Answer.SERVING if service.health.is_ready() else _Answer.NOT_SERVING)

    def check(question: _Question) -> _Answer:
        answer = status_of(question.service)
        if answer.status == _Answer.SERVICE_UNKNOWN:
            raise UnknownModelError(f"no model or service is named {quoted(question.service)}")
        return answer

    async def watch(questions: AsyncIterator[_Question]) -> AsyncIterator[_Answer]:
        name = (await anext(questions, _Question())).service[:_MAX_NAME_LENGTH]
        while True:
            yield (told := status_of(name))
            while status_of(name) == told:
                await changed.wait()

    service.health.subscribers.append(wake_watchers)
    methods = {
        "Check": handlers.lookup(_Question, check),
        "Watch": handlers.lookup_stream(_Question, watch),
    }
    return grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)


def reflection_service(handlers: Handlers, apis: Sequence[str]) -> grpc.GenericRpcHandler:
    described = DescriptorPool()
    for module in (messages, inference_pb2, health_pb2, reflection_pb2):
        described.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    names = (*apis, HEALTH_SERVICE, reflection.SERVICE_NAME)
    describe: Any = reflection.aio.ReflectionServicer(names, described).ServerReflectionInfo
    method = handlers.lookup_stream(
        reflection_pb2.ServerReflectionRequest, lambda questions: describe(questions, None)
    )
    return grpc.method_handlers_generic_handler(
        reflection.SERVICE_NAME, {"ServerReflectionInfo": method}
    )
