"""The page at /, the preview that it draws on, and the OpenAPI description."""

import json
from importlib.metadata import version
from pathlib import Path

import yaml
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from roiserve.api.http.bodies import read_body
from roiserve.api.http.endpoints import Endpoint, EndpointFactory
from roiserve.core.requests import Call, Request
from roiserve.service.uploads import Upload

_HERE = Path(__file__).parent
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/main.js": ("main.js", "text/javascript"),
    "/page/views.js": ("views.js", "text/javascript"),
    "/page/masks.js": ("masks.js", "text/javascript"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    # The page can load nothing from elsewhere, and run no script but its own files.
    "content-security-policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'self'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def static_routes(endpoints: EndpointFactory) -> list[Route]:
    """The files hold nothing of the server's models, so they need no token."""

    async def preview(http: HttpRequest, call: Call) -> Response:
        with Upload(endpoints.service.uploads) as upload:
            request = Request(await read_body(http, upload), http.query_params.get("model", ""))
        return Response(await endpoints.service.preview(call, request), media_type="image/jpeg")

    description = yaml.safe_load((_HERE / "openapi.yaml").read_bytes())
    description["info"]["version"] = version("roiserve")
    return [
        *(
            Route(path, _static_endpoint((_HERE / "page" / name).read_bytes(), media_type))
            for path, (name, media_type) in _PAGE_FILES.items()
        ),
        Route("/page/preview", endpoints.endpoint(preview), methods=["POST"]),
        Route(
            "/openapi.json", _static_endpoint(json.dumps(description).encode(), "application/json")
        ),
    ]


def _static_endpoint(content: bytes, media_type: str) -> Endpoint:
    async def endpoint(_: HttpRequest) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return endpoint
