"""gRPC's two standard services: health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from roiserve.api.grpc.handlers import HandlerFactory
from roiserve.api.grpc.open_inference import inference_pb2
from roiserve.core.errors import UnknownModelError, quoted
from roiserve_common.proto import messages

HEALTH_SERVICE = health.SERVICE_NAME
_MAX_NAME_LENGTH = 1024  # a watch holds its name for as long as it lasts
_Request = health_pb2.HealthCheckRequest
_Response = health_pb2.HealthCheckResponse


def health_service(handlers: HandlerFactory, apis: Sequence[str]) -> grpc.GenericRpcHandler:
    """Gives the service's readiness under each model's name, each API's, and no name."""
    service, changed = handlers.service, asyncio.Event()

    def wake_watchers() -> None:
        changed.set()
        changed.clear()

    def current_status(name: str) -> _Response:
        if name not in ("", *apis, *service.scheduler.model_names):
            return _Response(status=_Response.SERVICE_UNKNOWN)
        return _Response(
            status=_Response.SERVING if service.health.is_ready() else _Response.NOT_SERVING
        )

    def check(request: _Request) -> _Response:
        response = current_status(request.service)
        if response.status == _Response.SERVICE_UNKNOWN:
            raise UnknownModelError(f"no model or service is named {quoted(request.service)}")
        return response

    async def watch(requests: AsyncIterator[_Request]) -> AsyncIterator[_Response]:
        name = (await anext(requests, _Request())).service[:_MAX_NAME_LENGTH]
        while True:
            yield (status := current_status(name))
            while current_status(name) == status:
                await changed.wait()

    service.health.subscribers.append(wake_watchers)
    methods = {
        "Check": handlers.lookup(_Request, check),
        "Watch": handlers.metadata_stream_handler(_Request, watch),
    }
    return grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)


def reflection_service(handlers: HandlerFactory, apis: Sequence[str]) -> grpc.GenericRpcHandler:
    pool = DescriptorPool()
    for module in (messages, inference_pb2, health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    names = (*apis, HEALTH_SERVICE, reflection.SERVICE_NAME)
    describe: Any = reflection.aio.ReflectionServicer(names, pool).ServerReflectionInfo
    method = handlers.metadata_stream_handler(
        reflection_pb2.ServerReflectionRequest, lambda requests: describe(requests, None)
    )
    return grpc.method_handlers_generic_handler(
        reflection.SERVICE_NAME, {"ServerReflectionInfo": method}
    )
