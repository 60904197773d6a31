"""The Open Inference Protocol's gRPC form, `inference.GRPCInferenceService`."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import grpc

from roiserve.api import open_inference as protocol
from roiserve.api.grpc.handlers import Handlers, attempt
from roiserve.api.grpc.open_inference import inference_pb2 as messages
from roiserve.api.grpc.protobuf_parser import parse
from roiserve.core.errors import RequestError
from roiserve.core.requests import Call, Request
from roiserve.core.results import Failure, Result
from roiserve.service.service import Service

SERVICE = "inference.GRPCInferenceService"


class _Inference(NamedTuple):
    """A request, and what its response needs to know of it."""

    request: Request | Failure
    id: str = ""
    outputs: tuple[str, ...] = ()


def open_inference_service(handlers: Handlers) -> grpc.GenericRpcHandler:
    service = handlers.service

    async def infer(call: Call, one: _Inference) -> messages.ModelInferResponse | Failure:
        return await service.detect(call, one.request, partial(_response, one.id, one.outputs))

    async def infer_frame(call: Call, one: _Inference) -> messages.ModelStreamInferResponse:
        reply = await infer(call, one)
        if isinstance(reply, Failure):
            return messages.ModelStreamInferResponse(
                error_message=reply.cause, infer_response=messages.ModelInferResponse(id=one.id)
            )
        return messages.ModelStreamInferResponse(infer_response=reply)

    def server_live(_: object) -> messages.ServerLiveResponse:
        return messages.ServerLiveResponse(live=service.health.is_live())

    def server_ready(_: object) -> messages.ServerReadyResponse:
        return messages.ServerReadyResponse(ready=service.health.is_ready())

    def model_ready(asked: messages.ModelReadyRequest) -> messages.ModelReadyResponse:
        is_ready = protocol.is_model_ready(service, asked.name, asked.version)
        return messages.ModelReadyResponse(ready=is_ready)

    def model_metadata(asked: messages.ModelMetadataRequest) -> messages.ModelMetadataResponse:
        fields = protocol.model_metadata(service, asked.name, asked.version)
        return messages.ModelMetadataResponse(**fields)

    def model_config(asked: messages.ModelConfigRequest) -> messages.ModelConfigResponse:
        fields = protocol.model_config(service, asked.name, asked.version)
        return messages.ModelConfigResponse(config=fields)

    def repository_index(
        asked: messages.RepositoryIndexRequest,
    ) -> messages.RepositoryIndexResponse:
        return messages.RepositoryIndexResponse(models=protocol.model_index(service, asked.ready))

    about = messages.ServerMetadataResponse(**protocol.server_metadata())
    read = partial(_read, service)
    methods = {
        "ServerLive": handlers.lookup(messages.ServerLiveRequest, server_live),
        "ServerReady": handlers.lookup(messages.ServerReadyRequest, server_ready),
        "ModelReady": handlers.lookup(messages.ModelReadyRequest, model_ready),
        "ServerMetadata": handlers.lookup(messages.ServerMetadataRequest, lambda _: about),
        "ModelMetadata": handlers.lookup(messages.ModelMetadataRequest, model_metadata),
        "ModelConfig": handlers.lookup(messages.ModelConfigRequest, model_config),
        "RepositoryIndex": handlers.lookup(messages.RepositoryIndexRequest, repository_index),
        "ModelInfer": handlers.unary(read, infer),
        "ModelStreamInfer": handlers.stream(read, infer_frame, attrgetter("request")),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


def _read(service: Service, data: bytes) -> _Inference:
    """Parses a request. One that is faulty keeps its id, which a stream's error echoes."""
    message = attempt(parse, messages.ModelInferRequest, data)
    if isinstance(message, Failure):
        return _Inference(message)
    try:
        protocol.require_short_id(message.id)
        protocol.require_version(message.model_version)
        protocol.require_known_parameters(message)
        asked = (output.name for output in message.outputs)
        outputs = protocol.read_output_names(service, message.model_name, asked)
        options = protocol.read_options(partial(_parameter, message), outputs)
        request = Request(_image(message), message.model_name, options)
    except Exception as error:
        return _Inference(Failure.from_error(error), message.id[: protocol.MAX_ID_LENGTH])
    return _Inference(request, message.id, outputs)


def _image(message: messages.ModelInferRequest) -> bytes:
    protocol.require_image_input(message.inputs)
    raw, typed = message.raw_input_contents, message.inputs[0].contents.bytes_contents
    if len(raw) + len(typed) != 1:
        raise RequestError("image needs one element, in raw_input_contents or in bytes_contents")
    return protocol.read_raw_element(raw[0]) if raw else typed[0]


def _parameter(message: messages.ModelInferRequest, name: str) -> object | None:
    if name not in message.parameters:
        return None
    parameter = message.parameters[name]
    value: object = getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
    return value


def _response(
    request_id: str, outputs: tuple[str, ...], result: Result
) -> messages.ModelInferResponse:
    """A response with raw contents, the only kind that Triton's clients read."""
    response = messages.ModelInferResponse(
        model_name=result.model, model_version=protocol.VERSION, id=request_id
    )
    for name, value in protocol.response_parameters(result).items():
        if isinstance(value, str):
            response.parameters[name].string_param = value
        else:
            response.parameters[name].int64_param = value
    for tensor in protocol.output_tensors(result, outputs):
        response.outputs.add(**tensor.header())
        response.raw_output_contents.append(tensor.raw())
    return response
