"""Our own HTTP API, under /v1."""

import asyncio
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from roiserve.api import options
from roiserve.api.http.bodies import read_body, read_form
from roiserve.api.http.endpoints import Endpoints, ParsedRequest
from roiserve.api.messages import describe_models
from roiserve.core.errors import RequestError, quoted
from roiserve.core.instances import KEYPOINTS
from roiserve.core.requests import Call, Options, Request
from roiserve.core.results import Result
from roiserve.service.deadlines import until_deadline
from roiserve.service.uploads import Upload
from roiserve.spec import faults_of

_IMAGE_FIELD = "image"
_MAX_FIELD_BYTES = 1024


# A query or a form repeats `label`, where other protocols have a list of `labels`.
_REPEATABLE = {"label": "labels", "min_score": "min_score"}
_PARAMETERS = ("model", *("label" if one == "labels" else one for one in options.NAMES), "timeout")


class _Routing(BaseModel):
    """The parameters that are not options of the detection."""

    model: str = ""
    timeout: float | None = Field(None, gt=0, le=1e6, allow_inf_nan=False)


def detection_routes(endpoints: Endpoints) -> list[Route]:
    async def list_models(_: HttpRequest, __: Call) -> Response:
        return JSONResponse({"models": describe_models(endpoints.service)})

    return [
        Route("/v1/detect", endpoints.detecting(_read_request), methods=["POST"]),
        Route("/v1/models", endpoints.guarded(list_models)),
    ]


async def _read_request(http: HttpRequest, call: Call, upload: Upload) -> ParsedRequest:
    pairs = http.query_params.multi_items()
    model, asked = _read_parameters(pairs, call)
    async with until_deadline(call):
        image = await read_body(http, upload)

    # Any other type is taken for an image, since curl calls every body a URL-encoded form.
    content_type = http.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/form-data"):
        image, fields = _split_form(await asyncio.to_thread(read_form, content_type, image))
        model, asked = _read_parameters([*pairs, *fields], call)
    return ParsedRequest(Request(image, model, asked), _response)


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


def _read_parameters(pairs: Iterable[tuple[str, str]], call: Call) -> tuple[str, Options]:
    """The model's name and the options. The call gets any deadline."""
    given: dict[str, Any] = {}
    for name, value in pairs:
        if name not in _PARAMETERS:
            raise RequestError(f"the parameters are {', '.join(_PARAMETERS)}, not {quoted(name)}")
        if not value:  # as from a blank form field, which takes its default
            continue
        if name in _REPEATABLE:
            given.setdefault(_REPEATABLE[name], []).append(value)
        elif name in given:
            raise RequestError(f"{name} is given more than once")
        else:
            given[name] = value
    try:
        routing = _Routing.model_validate(given)
    except ValidationError as error:
        raise RequestError(faults_of(error)) from None
    if routing.timeout:
        call.deadline = call.arrived + routing.timeout
    return routing.model, options.read_options({name: given.get(name) for name in options.NAMES})


def _response(result: Result) -> Response:
    """The result as an entry of `detect --json`, but for its file's name."""
    return JSONResponse(
        {
            "width": result.size.width,
            "height": result.size.height,
            "detections": _detections(result),
            "model": result.model,
            "batch_size": result.batch_size,
            "model_digest": result.digest,
            "model_version": result.model_version,
            "request_id": result.request_id,
            "timings": result.timings,
        }
    )


def _detections(result: Result) -> list[dict[str, object]]:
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
