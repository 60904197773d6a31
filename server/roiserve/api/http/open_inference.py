"""The Open Inference Protocol's REST form, under /v2, with Triton's binary extension.

In that extension, raw tensors follow the JSON, and a header gives the JSON's length. If that is
0, the body is the image file alone.
"""

import json
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel, ConfigDict
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from roiserve.api import open_inference as protocol
from roiserve.api.http.bodies import read_body
from roiserve.api.http.endpoints import EndpointFactory, ParsedRequest
from roiserve.api.http.json_bodies import read_json
from roiserve.core.errors import RequestError
from roiserve.core.requests import Call, Request
from roiserve.core.results import Result
from roiserve.scheduler.interface import ModelVersion
from roiserve.service.service import Service
from roiserve.service.uploads import Upload

JSON_LENGTH_HEADER = "inference-header-content-length"
_Parameters = dict[str, str | bool | int | float | None]


class _Input(BaseModel, extra="forbid"):
    name: str
    datatype: str
    shape: list[int]
    parameters: _Parameters | None = None
    data: Any = None


class _RequestedOutput(BaseModel, extra="forbid"):
    name: str
    parameters: _Parameters | None = None


class _InferRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model_name: str | None = None  # some clients repeat these two from the path
    model_version: str | None = None
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: list[_Input]
    outputs: list[_RequestedOutput] | None = None


class _IndexRequest(BaseModel):
    ready: bool = False


def open_inference_routes(endpoints: EndpointFactory) -> list[Route]:
    service, health = endpoints.service, endpoints.service.health
    server_metadata = protocol.server_metadata() | {"extensions": ["binary_tensor_data"]}

    def find_model(http: HttpRequest) -> ModelVersion:
        return protocol.find_model(service, *_model_and_version(http))

    async def server_live(_: HttpRequest) -> Response:
        return _probe_response({"live": health.is_live()}, health.is_live())

    async def server_ready(_: HttpRequest) -> Response:
        return _probe_response({"ready": health.is_ready()}, health.is_ready())

    async def model_ready(http: HttpRequest, _: Call) -> Response:
        name = find_model(http).name  # an unknown one gets 404, which clients read as False
        return _probe_response({"name": name, "ready": health.is_ready()}, health.is_ready())

    async def repository_index(http: HttpRequest, call: Call) -> Response:
        with Upload(service.uploads) as upload:
            body = await read_body(http, upload) or b"{}"
            query, _ = await read_json(body, _IndexRequest.model_validate_json)
        return JSONResponse(protocol.model_index(service, query.ready))

    routes = [
        Route("/v2", endpoints.lookup(lambda _: server_metadata)),
        Route("/v2/health/live", server_live),  # these two need no token, as with gRPC's health
        Route("/v2/health/ready", server_ready),
        Route("/v2/repository/index", endpoints.endpoint(repository_index), methods=["POST"]),
    ]
    metadata = endpoints.lookup(lambda http: protocol.model_metadata(find_model(http)))
    config = endpoints.lookup(lambda http: protocol.model_config(find_model(http)))
    infer = endpoints.detection(partial(_read_request, service))
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        routes += [
            Route(model, metadata),
            Route(f"{model}/config", config),
            Route(f"{model}/ready", endpoints.endpoint(model_ready)),
            Route(f"{model}/infer", infer, methods=["POST"]),
        ]
    return routes


def _probe_response(body: object, passes: bool) -> Response:
    return JSONResponse(body, HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE)


def _model_and_version(http: HttpRequest) -> tuple[str, str]:
    return http.path_params["model"], http.path_params.get("version", "")


async def _read_request(
    service: Service, http: HttpRequest, _: Call, upload: Upload
) -> ParsedRequest:
    model, version = _model_and_version(http)
    protocol.require_version(version)
    body = await read_body(http, upload)
    json_length = _json_length(http, len(body))
    if body and not json_length:
        return ParsedRequest(Request(body, model), partial(_write_response, "", {}, True))
    raw = memoryview(body)[json_length:]
    message, image = await read_json(
        body[:json_length], _InferRequest.model_validate_json, partial(_base64_image, len(raw))
    )
    if image is None:
        image = protocol.read_raw_element(raw)
    parameters = message.parameters or {}

    output_parameters = {output.name: output.parameters or {} for output in message.outputs or ()}
    is_binary_by_default = bool(parameters.get("binary_data_output"))
    is_binary = {
        name: bool(output_parameters[name].get("binary_data", is_binary_by_default))
        for name in protocol.read_output_names(service, model, message)
    }
    options = protocol.read_options(parameters.get, is_binary)
    encode = partial(_write_response, message.id or "", is_binary, is_binary_by_default)
    return ParsedRequest(Request(image, model, options), encode)


def _json_length(http: HttpRequest, body_length: int) -> int:
    text = http.headers.get(JSON_LENGTH_HEADER, str(body_length))
    if not (text.isdecimal() and len(text) < 20 and int(text) <= body_length):
        raise RequestError(f"{JSON_LENGTH_HEADER} must be a number from 0 to {body_length}")
    return int(text)


def _base64_image(raw_bytes: int, message: _InferRequest) -> str | None:
    """Checks a request. Returns its image in base64, or None if that is raw, after the JSON."""
    protocol.validate_request(message)
    (tensor,) = message.inputs
    if (tensor.parameters or {}).get("binary_data_size", 0) != raw_bytes:
        raise RequestError(f"binary_data_size must be the {raw_bytes} bytes that follow the JSON")
    if raw_bytes:
        return None
    match tensor.data:
        case [str(encoded)]:
            return encoded
    raise RequestError("image's data must be a list of one string: an image file in base64")


def _write_response(
    request_id: str, is_binary: Mapping[str, bool], is_binary_by_default: bool, result: Result
) -> Response:
    """`is_binary` has the outputs that the request names. If it is empty, all are sent."""
    outputs, raw_tensors = [], []
    for tensor in protocol.output_tensors(result, list(is_binary)):
        if is_binary.get(tensor.name, is_binary_by_default):
            raw_tensors.append(raw := tensor.to_bytes())
            outputs.append(tensor.header() | {"parameters": {"binary_data_size": len(raw)}})
        else:
            outputs.append(tensor.header() | {"data": tensor.to_list()})
    message = {
        "model_name": result.model,
        "model_version": protocol.VERSION,
        "id": request_id,
        "parameters": protocol.response_parameters(result),
        "outputs": outputs,
    }
    if not raw_tensors:
        return JSONResponse(message)
    text = json.dumps(message).encode()
    return Response(
        b"".join([text, *raw_tensors]),
        headers={JSON_LENGTH_HEADER: str(len(text))},
        media_type="application/octet-stream",
    )
