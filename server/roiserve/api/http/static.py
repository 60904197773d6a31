"""The page at /, the routes that only it calls, and the OpenAPI description."""

import json
from importlib.metadata import version
from pathlib import Path

import yaml
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from roiserve.api.http.bodies import read_body
from roiserve.api.http.endpoints import Endpoint, EndpointFactory
from roiserve.api.options import parse_options
from roiserve.core.requests import Call, Request
from roiserve.images.preview import LARGE_PREVIEW_SIDE, PREVIEW_SIDE
from roiserve.service.uploads import Upload

_HERE = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The page can load nothing from elsewhere, and run no script but its own files.
    "content-security-policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'self'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def static_routes(endpoints: EndpointFactory) -> list[Route]:
    """The files hold nothing of the server's models, so they need no token."""
    service = endpoints.service

    async def read_request(http: HttpRequest) -> Request:
        options = parse_options({"page": http.query_params.get("page")})
        with Upload(service.uploads) as upload:
            image = await read_body(http, upload)
        return Request(image, http.query_params.get("model", ""), options)

    async def preview(http: HttpRequest, call: Call) -> Response:
        side = LARGE_PREVIEW_SIDE if http.query_params.get("size") == "large" else PREVIEW_SIDE
        jpeg = await service.preview(call, await read_request(http), side)
        return Response(jpeg, media_type="image/jpeg")

    async def count_pages(http: HttpRequest, call: Call) -> Response:
        return JSONResponse({"pages": await service.count_pages(call, await read_request(http))})

    description = yaml.safe_load((_HERE / "openapi.yaml").read_bytes())
    description["info"]["version"] = version("roiserve")
    return [
        Route("/", _static_endpoint((_HERE / "page/index.html").read_bytes(), "text/html")),
        *(
            Route(f"/page/{file.name}", _static_endpoint(file.read_bytes(), media_type))
            for suffix, media_type in _MEDIA_TYPES.items()
            for file in (_HERE / "page").glob(f"*{suffix}")
        ),
        Route("/page/count-pages", endpoints.endpoint(count_pages), methods=["POST"]),
        Route("/page/preview", endpoints.endpoint(preview), methods=["POST"]),
        Route(
            "/openapi.json", _static_endpoint(json.dumps(description).encode(), "application/json")
        ),
    ]


def _static_endpoint(content: bytes, media_type: str) -> Endpoint:
    async def endpoint(_: HttpRequest) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return endpoint
