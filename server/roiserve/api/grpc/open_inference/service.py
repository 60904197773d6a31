"""The Open Inference Protocol's gRPC form, `inference.GRPCInferenceService`."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import grpc

from roiserve.api import open_inference as protocol
from roiserve.api.grpc.handlers import Handler, HandlerFactory, try_read
from roiserve.api.grpc.open_inference import inference_pb2 as messages
from roiserve.api.grpc.protobuf_parser import parse
from roiserve.core.errors import RequestError
from roiserve.core.requests import Call, Request
from roiserve.core.results import Failure, Result
from roiserve.scheduler.interface import ModelVersion
from roiserve.service.service import Service

INFERENCE_SERVICE = "inference.GRPCInferenceService"


class _ParsedInferRequest(NamedTuple):
    """A request, and what its response needs to know of it."""

    request: Request | Failure
    id: str = ""
    outputs: tuple[str, ...] = ()


def open_inference_service(handlers: HandlerFactory) -> grpc.GenericRpcHandler:
    service = handlers.service

    async def infer(
        call: Call, inference: _ParsedInferRequest
    ) -> messages.ModelInferResponse | Failure:
        return await service.detect(
            call, inference.request, partial(_write_response, inference.id, inference.outputs)
        )

    async def infer_frame(
        call: Call, inference: _ParsedInferRequest
    ) -> messages.ModelStreamInferResponse:
        reply = await infer(call, inference)
        if isinstance(reply, Failure):
            return messages.ModelStreamInferResponse(
                error_message=reply.cause,
                infer_response=messages.ModelInferResponse(id=inference.id),
            )
        return messages.ModelStreamInferResponse(infer_response=reply)

    def lookup(rpc: str, reply_fields: Callable[[Any], dict[str, Any]]) -> Handler:
        """The protocol names each RPC's messages after it."""
        request_type, response_type = (
            getattr(messages, rpc + end) for end in ("Request", "Response")
        )
        return handlers.lookup(request_type, lambda request: response_type(**reply_fields(request)))

    read = partial(_read_request, service)
    methods = {
        rpc: lookup(rpc, reply_fields) for rpc, reply_fields in _metadata_rpcs(service).items()
    }
    methods["ModelInfer"] = handlers.unary(read, infer)
    methods["ModelStreamInfer"] = handlers.stream(read, infer_frame, attrgetter("request"))
    return grpc.method_handlers_generic_handler(INFERENCE_SERVICE, methods)


def _metadata_rpcs(service: Service) -> dict[str, Callable[[Any], dict[str, Any]]]:
    """The RPCs that only ask about the server, each with what gives its response's fields."""
    server_metadata = protocol.server_metadata()

    def model(request: Any) -> ModelVersion:
        return protocol.find_model(service, request.name, request.version)

    return {
        "ServerLive": lambda _: {"live": service.health.is_live()},
        "ServerReady": lambda _: {"ready": service.health.is_ready()},
        "ServerMetadata": lambda _: server_metadata,
        "ModelReady": lambda request: {
            "ready": protocol.is_model_ready(service, request.name, request.version)
        },
        "ModelMetadata": lambda request: protocol.model_metadata(model(request)),
        "ModelConfig": lambda request: {"config": protocol.model_config(model(request))},
        "RepositoryIndex": lambda request: {"models": protocol.model_index(service, request.ready)},
    }


def _read_request(service: Service, data: bytes) -> _ParsedInferRequest:
    """Parses a request. An invalid one keeps its id, which a stream's error echoes."""
    message = try_read(parse, messages.ModelInferRequest, data)
    if isinstance(message, Failure):
        return _ParsedInferRequest(message)
    try:
        protocol.require_version(message.model_version)
        protocol.validate_request(message)
        outputs = protocol.read_output_names(service, message.model_name, message)
        options = protocol.read_options(partial(_read_parameter, message), outputs)
        request = Request(_read_image(message), message.model_name, options)
    except Exception as error:
        return _ParsedInferRequest(Failure.from_error(error), message.id[: protocol.MAX_ID_LENGTH])
    return _ParsedInferRequest(request, message.id, outputs)


def _read_image(message: messages.ModelInferRequest) -> bytes:
    raw, typed = message.raw_input_contents, message.inputs[0].contents.bytes_contents
    if len(raw) + len(typed) != 1:
        raise RequestError("image needs one element, in raw_input_contents or in bytes_contents")
    return protocol.read_raw_element(raw[0]) if raw else typed[0]


def _read_parameter(message: messages.ModelInferRequest, name: str) -> object | None:
    if name not in message.parameters:
        return None
    parameter = message.parameters[name]
    value: object = getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
    return value


def _write_response(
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
        response.raw_output_contents.append(tensor.to_bytes())
    return response
