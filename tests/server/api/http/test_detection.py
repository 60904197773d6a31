"""Our own HTTP API, through curl and httpx, on real servers."""

import json
import subprocess

import pytest

from roiserve.api.http.bodies import MAX_BODY_BYTES
from roiserve_client import Detection
from testing.fake_engine import BREAKS_THE_MODEL, NEVER_FITS
from testing.raw_http import reply_on, started_post
from testing.seeded import encode, photo
from testing.server_process import (
    assert_same_detections,
    find_program,
    http_client,
    roiserve,
    wait_until,
)
from testing.server_thread import http_scene, image

JPEG = encode(photo(200, 150), "JPEG")


def rows(entry):
    return [Detection(**one) for one in entry["detections"]]


@pytest.mark.slow
def test_curl_gets_an_entry_of_detect_json(server, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(JPEG)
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


@pytest.mark.slow
def test_each_error_has_its_status_a_cause_and_a_count():
    good, form = image(130), {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + good
    cases = [
        ({"content": b""}, 400, "empty"),
        ({"content": b"hello"}, 400, "not an image"),
        ({"content": JPEG[:900]}, 400, "truncated"),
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
        for request, status, cause in cases:
            counted = s.server.metric("roiserve_requests_total")
            response = s.http.post("v1/detect", **{"content": good} | request)
            assert (response.status_code, *response.json()) == (status, "error", "code"), request
            assert cause in response.json()["error"]
            assert s.server.metric("roiserve_requests_total") == counted + 1
        assert s.value("roiserve_requests_in_flight") == 0

        wrong_method, wrong_path = s.http.get("v1/detect"), s.http.get("v3")
        assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")
        assert (wrong_path.status_code, wrong_path.json()["code"]) == (404, "NOT_FOUND")


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_reply_names_its_call_and_times_its_stages():
    with http_scene(open_gate=True) as s:
        for request_id, is_kept in [("mine-1", True), ("a b", False)]:
            reply = s.http.post(
                "v1/detect", content=image(130), headers={"x-request-id": request_id}
            )
            assert (reply.headers["x-request-id"] == request_id) is is_kept
        stages = dict(one.split(";dur=") for one in reply.headers["server-timing"].split(", "))
        assert list(stages) == ["decode", "queue", "infer", "reply"]
        assert all(float(milliseconds) >= 0 for milliseconds in stages.values())
