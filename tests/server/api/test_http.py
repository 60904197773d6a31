"""The HTTP port, through curl and httpx, on real servers."""

import json
import socket
import ssl
import subprocess
from contextlib import contextmanager
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from roiserve.api.http.bodies import MAX_BODY_BYTES
from roiserve.api.http.server import http_application
from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens, load_tls
from roiserve_client import Detection
from testing.fake_engine import BREAKS_THE_MODEL, NEVER_FITS
from testing.seeded import encode, photo
from testing.server_process import (
    PATIENCE,
    STAND_IN,
    assert_same_detections,
    find_program,
    http_client,
    roiserve,
    running_server,
    wait_until,
)
from testing.server_thread import image, scene

PHOTO = encode(photo(200, 150), "JPEG")


def rows(entry):
    return [Detection(**one) for one in entry["detections"]]


@contextmanager
def http_scene(*sources, **settings):
    with scene(*sources, **settings) as s, http_client(s.server.http_url) as s.http:
        s.post = lambda data, **query: s.http.post("v1/detect", content=data, params=query)
        yield s


@contextmanager
def started_post(s, *headers, target="/v1/detect"):
    """A bare connection on which a request's headers have been sent."""
    url = urlsplit(s.server.http_url)
    with socket.create_connection((url.hostname, url.port), PATIENCE) as connection:
        lines = [f"POST {target} HTTP/1.1", "host: localhost", *headers, "", ""]
        connection.sendall("\r\n".join(lines).encode())
        yield connection


def reply_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)


def test_curl_gets_an_entry_of_detect_json(server, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(PHOTO)
    filters = ["--model=seeded", "--min-score=0.05", "--label=red", "--label=blue"]
    printed = roiserve("detect", path, "--json", f"--server={server.address}", *filters).stdout
    (expected,) = json.loads(printed)
    assert len(expected["detections"]) > 3

    def curl(query, *options):
        command = [find_program("curl"), "--silent", "--fail", "--noproxy", "*", *options]
        return json.loads(subprocess.check_output([*command, f"{server.http_url}v1/detect{query}"]))

    query = "?model=seeded&min_score=0.05&label=red&label=blue"
    fields = [f"-F{field}" for field in query[1:].split("&")]
    for entry in [
        curl(query, "--data-binary", f"@{path}"),
        curl(query, "--data-binary", f"@{path}", "-HTransfer-Encoding: chunked"),
        curl(query, "--data-binary", f"@{path}", "-HExpect: 100-continue"),
        curl(query, f"-Fimage=@{path}"),
        curl(query, f"-Fimage=<{path}"),
        curl("", f"-Fimage=@{path}", *fields, "-Fmax_boxes="),
    ]:
        assert_same_detections(rows(entry), rows(expected))
        varying = dict.fromkeys(("detections", "request_id", "timings"))
        assert entry.keys() | {"file"} == expected.keys()
        assert entry | {"file": str(path)} | varying == expected | varying
    assert len(curl(f"{query}&max_boxes=2", f"-Fimage=@{path}")["detections"]) == 2


def test_the_models_are_those_that_grpc_lists(server, client):
    with http_client(server.http_url) as http:
        listed = http.get("v1/models").json()["models"]
    assert [one["name"] for one in listed] == ["seeded", "second"]
    for ours, theirs in zip(listed, client.list_models(), strict=True):
        assert (ours["labels"], ours["digest"]) == (list(theirs.labels), theirs.digest)
        assert ours["min_score"] == pytest.approx(theirs.min_score)


def test_each_fault_has_its_status_a_cause_and_a_count():
    good, form = image(130), {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + good
    faults = [
        ({"content": b""}, 400, "empty"),
        ({"content": b"hello"}, 400, "not an image"),
        ({"content": PHOTO[:900]}, 400, "truncated"),
        ({"params": "model=other"}, 404, "no model is named 'other'"),
        ({"params": "min_score=2"}, 400, "min_score must be from"),
        ({"params": "min_score=high"}, 400, "min_score"),
        ({"params": "min_score=nan"}, 400, "min_score"),
        ({"params": "max_boxes=1.5"}, 400, "max_boxes"),
        ({"params": "label=pink"}, 400, "no label 'pink'"),
        ({"params": "minscore=0.3"}, 400, "not 'minscore'"),
        ({"params": "min_score=0.3&min_score=0.4"}, 400, "more than once"),
        ({"params": "timeout=0"}, 400, "timeout"),
        ({"headers": {"content-encoding": "gzip"}}, 400, "compressed"),
        ({"content": None, "files": {"file": good}}, 400, "one field named image, and has 0"),
        ({"content": None, "files": [("image", good)] * 2}, 400, "and has 2"),
        ({"headers": form}, 400, "form cannot be read"),
        ({"headers": form, "content": part}, 400, "ends before its last boundary"),
        ({"headers": {"content-type": "multipart/form-data"}}, 400, "form cannot be read"),
        ({"content": image(BREAKS_THE_MODEL)}, 500, "the server's log has the cause"),
        ({"content": image(NEVER_FITS)}, 503, "out of memory"),
    ]
    with http_scene(open_gate=True) as s:
        for request, status, cause in faults:
            counted = s.server.metric("roiserve_requests_total")
            response = s.http.post("v1/detect", **{"content": good} | request)
            assert (response.status_code, *response.json()) == (status, "error", "code"), request
            assert cause in response.json()["error"]
            assert s.server.metric("roiserve_requests_total") == counted + 1
        assert s.value("roiserve_requests_in_flight") == 0

        wrong_method, wrong_path = s.http.get("v1/detect"), s.http.get("v3")
        assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")
        assert (wrong_path.status_code, wrong_path.json()["code"]) == (404, "NOT_FOUND")


def test_a_large_body_is_refused_before_it_has_all_come():
    with http_scene(open_gate=True) as s:
        with started_post(s, f"content-length: {MAX_BODY_BYTES + 1}") as connection:
            assert reply_on(connection)[0] == 413
        with started_post(s, "transfer-encoding: chunked") as connection:
            for _ in range((MAX_BODY_BYTES >> 20) + 1):
                connection.sendall(b"100000\r\n" + bytes(1 << 20) + b"\r\n")
            status, body = reply_on(connection)
        assert (status, "limit of 67,108,864 bytes" in body["error"]) == (413, True)
        assert s.server.metric("roiserve_refusals_total", reason="too_large") == 2


def test_http_and_grpc_share_batches_and_the_queues_limit():
    with http_scene(requests=3) as s:
        calls = s.queue(130, 131)
        posted = s.callers.submit(s.post, image(132))
        wait_until(lambda: s.jobs == 3)
        refused = s.post(image(133))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        s.model.gate.set()
        assert [posted.result().json()["batch_size"], calls[1].result().batch_size] == [2, 2]
        assert list(map(sorted, s.model.batches)) == [[130], [131, 132]]


def test_calls_that_expire_or_hang_up_never_reach_the_engine():
    data = image(132)
    with http_scene() as s:
        (running,) = s.queue(130)
        assert s.post(image(131), timeout=0.2).status_code == 504
        with started_post(s, "content-length: 9", target="/v1/detect?timeout=0.01") as stalled:
            assert reply_on(stalled)[0] == 504

        jobs = s.jobs
        with started_post(s, f"content-length: {len(data)}") as connection:
            connection.sendall(data)
            wait_until(lambda: s.jobs > jobs)
        with started_post(s, f"content-length: {len(data)}") as connection:
            connection.sendall(data[:10])
        wait_until(lambda: s.server.metric("roiserve_requests_total", code="CANCELLED") == 2)
        s.model.gate.set()
        running.result()
        assert s.model.batches == [[130]]
        assert s.server.metric("roiserve_requests_total", code="DEADLINE_EXCEEDED") == 2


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


def test_a_reply_names_its_call_and_times_its_stages():
    with http_scene(open_gate=True) as s:
        for given, is_kept in [("mine-1", True), ("a b", False)]:
            reply = s.http.post("v1/detect", content=image(130), headers={"x-request-id": given})
            assert (reply.headers["x-request-id"] == given) is is_kept
        stages = dict(one.split(";dur=") for one in reply.headers["server-timing"].split(", "))
        assert list(stages) == ["decode", "queue", "infer", "reply"]
        assert all(float(milliseconds) >= 0 for milliseconds in stages.values())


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
    files = {
        f"/page/{name}" for name in ("style.css", "main.js", "views.js", "masks.js", "icon.svg")
    }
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
            "Result": http.post("v1/detect", content=PHOTO).json(),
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


def test_the_port_is_off_unless_asked_for_and_a_taken_one_is_named():
    with running_server(program=STAND_IN) as server:
        server.process.terminate()
        assert "HTTP" not in server.process.stdout.read()
        server.process.wait()
    with socket.create_server(("127.0.0.1", 0)) as held:
        flags = ["--port=0", "--metrics-port=0", f"--http-port={held.getsockname()[1]}"]
        ended = subprocess.run([*STAND_IN, "serve", *flags], capture_output=True, text=True)
    assert (ended.returncode, "--http-port" in ended.stderr) == (1, True)
