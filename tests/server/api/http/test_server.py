"""The HTTP port: draining, tokens, TLS and its description."""

import asyncio
import re
import select
import socket
import ssl

import pytest

from roiserve.api.http.server import http_application
from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens, load_tls
from roiserve.core.errors import RoiserveError
from testing.raw_http import reply_on, started_post
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, http_client, wait_until
from testing.server_thread import http_scene, image, in_loop, scene

JPEG = encode(photo(200, 150), "JPEG")


def test_draining_finishes_admitted_calls_and_takes_no_more():
    import httpx

    with http_scene() as s:
        posted = s.callers.submit(s.post, image(130))
        wait_until(lambda: s.model.batches)
        s.stop()

        def is_closed():
            try:
                s.http.get("v2/health/live")
            except httpx.TransportError as error:
                return isinstance(error, httpx.ConnectError)

        wait_until(is_closed)
        s.model.gate.set()
        assert posted.result().json()["width"] == 130


@pytest.mark.parametrize("steps", range(12))
def test_a_caller_who_connects_as_the_drain_begins_is_not_left_waiting(steps):
    with socket.socket() as caller:
        with http_scene() as s:

            async def stop_and_connect():
                s.stop()
                for _ in range(steps):
                    await asyncio.sleep(0)
                return caller.connect_ex((s.http.base_url.host, s.http.base_url.port))

            was_refused = in_loop(stop_and_connect()).result()
        assert was_refused or select.select([caller], [], [], 0)[0], "the connection is still open"


def test_a_handshake_that_ends_during_the_drain_does_not_hold_it_up(pem):
    context = ssl.create_default_context(cafile=pem.ca)
    listening = PortSettings(http_port=0, tls=load_tls(pem.server, pem.server_key, None))
    with scene(listening=listening) as s, http_client(s.server.http_url, verify=context) as http:
        posted = s.callers.submit(http.post, "v1/detect", content=image(130))
        wait_until(lambda: s.model.batches)
        host, port = http.base_url.host, http.base_url.port
        late = socket.create_connection((host, port), PATIENCE)
        early = socket.create_connection((host, port), PATIENCE)
        with context.wrap_socket(early, server_hostname=host) as idle:
            s.stop()
            assert idle.recv(1) == b""
        with context.wrap_socket(late, server_hostname=host) as idle:
            assert idle.recv(1) == b""
        s.model.gate.set()
        assert posted.result().json()["width"] == 130


def test_every_route_needs_a_token_but_the_probes_and_the_pages_own_files(tmp_path):
    (tmp_path / "tokens").write_text("secret\n")
    listening = PortSettings(http_port=0, tokens=Tokens(tmp_path / "tokens"))
    with http_scene(listening=listening, open_gate=True) as s:
        open_paths = set()
        for route in http_application(s.service, listening).routes:
            path, method = route.path.format(model="gated", version=1), min(route.methods)
            none, wrong, right = (
                s.http.request(method, path, headers=header)
                for header in ({}, *({"authorization": f"Bearer {x}"} for x in ("no", "secret")))
            )
            assert right.status_code != 401
            if none.status_code != 401:
                open_paths.add(path)
                continue
            assert (wrong.status_code, wrong.headers["www-authenticate"]) == (401, "Bearer")
        with started_post(s, "content-length: 9") as connection:  # before any of the body
            assert reply_on(connection)[0] == 401
    files = {path for path in open_paths if re.fullmatch(r"/page/\w+\.(css|js|svg)", path)}
    assert "/page/main.js" in files
    assert open_paths == {"/", "/openapi.json", "/v2/health/live", "/v2/health/ready", *files}


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls(pem, is_mutual):
    import httpx

    def reaches(url, identity=None):
        context = ssl.create_default_context(cafile=pem.ca)
        if identity:
            context.load_cert_chain(*identity)
        try:
            with http_client(url, verify=context) as http:
                return http.post("v1/detect", content=image(130)).json()["width"] == 130
        except httpx.TransportError:
            return False

    tls = load_tls(pem.server, pem.server_key, pem.ca if is_mutual else None)
    with scene(listening=PortSettings(http_port=0, tls=tls), open_gate=True) as s:
        url = s.server.http_url
        assert reaches(url, (pem.client, pem.client_key))
        assert reaches(url) == reaches(url, (pem.stranger, pem.stranger_key)) == (not is_mutual)
        assert not reaches(url.replace("https", "http"))


def test_the_description_is_valid_and_true(server):
    from jsonschema import validate
    from openapi_spec_validator import validate as validate_description

    with http_client(server.http_url) as http:
        description = http.get("openapi.json").json()
        replies = {
            "Result": http.post("v1/detect", content=JPEG).json(),
            "Error": http.post("v1/detect").json(),
            "Model": http.get("v1/models").json()["models"][0],
        }
    validate_description(description)
    components = description["components"]
    for name, reply in replies.items():
        validate(reply, {"$ref": f"#/components/schemas/{name}", "components": components})
        assert reply.keys() == components["schemas"][name]["properties"].keys()

    with scene() as s:
        routes = http_application(s.service, PortSettings()).routes
    served = {
        (route.path.replace("/versions/{version}", ""), min(route.methods).lower())
        for route in routes
        if route.path.startswith("/v")
    }
    paths = description["paths"]
    assert served == {(path, how) for path in paths for how in {"get", "post"} & paths[path].keys()}


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = PortSettings(http_port=taken.getsockname()[1])
        with pytest.raises(RoiserveError, match="--http-port"), scene(listening=settings):
            pass
