"""Our own HTTP API, under /v1."""

import asyncio
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from roiserve.api.http.bodies import read_body, read_form
from roiserve.api.http.endpoints import EndpointFactory, ParsedRequest
from roiserve.api.http.json_bodies import read_json
from roiserve.api.messages import describe_models
from roiserve.api.options import OPTION_NAMES, parse_options
from roiserve.core.errors import RequestError, quoted
from roiserve.core.instances import KEYPOINTS
from roiserve.core.requests import Call, Options, Request
from roiserve.core.results import Result
from roiserve.service.deadlines import until_deadline
from roiserve.service.uploads import Upload
from roiserve.spec import describe_validation_error

_IMAGE_FIELD = "image"
_MAX_FIELD_BYTES = 1024
_STARTS_AS_JSON = re.compile(rb"\s{0,1024}\{")  # no image file does
_JSON_OBJECT = TypeAdapter(dict[str, Any])
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

_OPTIONS = (*OPTION_NAMES, "polygons")
_JSON_FIELDS = (_IMAGE_FIELD, "model", *_OPTIONS, "timeout")
# A query or a form repeats `label`, where JSON and other protocols have a list of `labels`.
_REPEATABLE = {"label": "labels", "min_score": "min_score"}
_PARAMETERS = ("model", *("label" if name == "labels" else name for name in _OPTIONS), "timeout")


class _CallParameters(BaseModel):
    """The parameters that are not options of the detection."""

    model: str = ""
    timeout: float | None = Field(None, gt=0, le=1e6, allow_inf_nan=False)


def detection_routes(endpoints: EndpointFactory) -> list[Route]:
    list_models = endpoints.lookup(lambda _: {"models": describe_models(endpoints.service)})
    return [
        Route("/v1/detect", endpoints.detection(_read_request), methods=["POST"]),
        Route("/v1/models", list_models),
    ]


async def _read_request(http: HttpRequest, call: Call, upload: Upload) -> ParsedRequest:
    pairs = http.query_params.multi_items()
    query = _group_by_name(pairs)
    model, options = _read_parameters(query, call)
    async with until_deadline(call):
        image = await read_body(http, upload)

    # No other type is believed, since curl calls every body a URL-encoded form.
    content_type = http.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/form-data"):
        image, fields = _split_form(await asyncio.to_thread(read_form, content_type, image))
        model, options = _read_parameters(_group_by_name([*pairs, *fields]), call)
    elif _STARTS_AS_JSON.match(image):
        image, values = await _split_json(image)
        if repeated := query.keys() & values.keys():
            raise RequestError(f"{min(repeated)} is given more than once")
        model, options = _read_parameters(query | values, call)
    return ParsedRequest(Request(image, model, options), _write_response)


async def _split_json(body: bytes) -> tuple[bytes, dict[str, Any]]:
    """A JSON object's image, and its other fields. A null takes its default."""

    def take_image(fields: dict[str, Any]) -> str | None:
        for name in fields:
            _require_known(name, _JSON_FIELDS)
        encoded = fields.pop(_IMAGE_FIELD, None)
        return encoded if isinstance(encoded, str) else None

    fields, image = await read_json(body, _JSON_OBJECT.validate_json, take_image)
    if image is None:
        raise RequestError("the JSON must have a string named image: an image file in base64")
    return image, {name: value for name, value in fields.items() if value is not None}


def _split_form(parts: list[tuple[str, bytes]]) -> tuple[bytes, list[tuple[str, str]]]:
    """A form's image, and its other fields as text."""
    images = [value for name, value in parts if name == _IMAGE_FIELD]
    if len(images) != 1:
        raise RequestError(f"the form must have one field named image, and has {len(images)}")
    fields = [
        (name, value[:_MAX_FIELD_BYTES].decode(errors="replace"))
        for name, value in parts
        if name != _IMAGE_FIELD
    ]
    return images[0], fields


def _require_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise RequestError(f"the parameters are {', '.join(known)}, not {quoted(name)}")


def _group_by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """The fields of a query or a form, as JSON would name them."""
    parameters: dict[str, Any] = {}
    for name, value in pairs:
        _require_known(name, _PARAMETERS)
        if not value:  # as from a blank form field, which takes its default
            continue
        if name in _REPEATABLE:
            parameters.setdefault(_REPEATABLE[name], []).append(value)
        elif name in parameters:
            raise RequestError(f"{name} is given more than once")
        else:
            parameters[name] = value
    return parameters


def _read_parameters(parameters: dict[str, Any], call: Call) -> tuple[str, Options]:
    """The model's name and the options. The call gets any deadline."""
    try:
        parsed = _CallParameters.model_validate(parameters)
    except ValidationError as error:
        raise RequestError(describe_validation_error(error)) from None
    if parsed.timeout:
        call.deadline = call.arrived + parsed.timeout
    options = parse_options({name: parameters.get(name) for name in _OPTIONS})
    if options.polygons and options.boxes_only:
        raise RequestError("boxes_only leaves out the masks that polygons needs")
    return parsed.model, options


def _write_response(result: Result) -> Response:
    """The result as an entry of `detect --json`, but for its file's name."""
    detections = _describe_detections(result)
    entry = {
        "width": result.size.width,
        "height": result.size.height,
        "detections": detections,
        "model": result.model,
        "batch_size": result.batch_size,
        "model_digest": result.digest,
        "model_version": result.model_version,
        "request_id": result.request_id,
        "timings": result.timings,
    }
    if result.polygons is None:
        return JSONResponse(entry)
    del entry["detections"]
    pairs = zip(detections, result.polygons, strict=True)
    traced = ",".join(
        _dump_with_raw_field(fields, "polygons", polygons) for fields, polygons in pairs
    )
    return Response(
        _dump_with_raw_field(entry, "detections", f"[{traced}]"), media_type="application/json"
    )


def _dump_with_raw_field(fields: dict[str, object], name: str, value: str) -> str:
    """The JSON of some fields, and of one more whose value is JSON already."""
    return f'{_to_json(fields).removesuffix("}")},"{name}":{value}}}'


def _describe_detections(result: Result) -> list[dict[str, object]]:
    instances, masks = result.instances, result.masks
    keypoints = instances.extras.get(KEYPOINTS)
    return [
        {
            **detection._asdict(),
            "class_id": int(instances.class_ids[row]),
            "mask": None if masks is None else {"size": result.size, "counts": masks[row]},
            "keypoints": None if keypoints is None else keypoints[row].tolist(),
        }
        for row, detection in enumerate(instances)
    ]
