"""One HTTP connection: pipelining, backpressure, upgrades and invalid heads."""

import json
import ssl
import subprocess
from contextlib import suppress
from http.client import HTTPResponse

import pytest

from roiserve.service import uploads
from testing.raw_http import LIVE, connect, post_request, read_replies, wait_until_closed
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, find_program, wait_until
from testing.server_thread import image, scene

DESCRIPTION = b"GET /openapi.json HTTP/1.1\r\nhost: localhost\r\n\r\n"


def send_until_blocked(connection, requests):
    connection.setblocking(False)
    with suppress(BlockingIOError, ssl.SSLWantWriteError):
        while True:
            connection.sendall(requests)
    connection.settimeout(PATIENCE)


@pytest.fixture
def connect_http(pem):
    def connect_to(url):
        if not url.startswith("https"):
            return connect(url)
        context = ssl.create_default_context(cafile=pem.ca)
        return context.wrap_socket(connect(url), server_hostname="localhost")

    return connect_to


def test_pipelined_requests_are_answered_in_order():
    large = encode(photo(300, 200), "BMP")
    offer = ("connection: upgrade", "upgrade: h2c")
    requests = [
        LIVE * 200,
        post_request(large),
        post_request(image(130), *offer),
        post_request(large, *offer),
        LIVE,
    ]
    with scene(open_gate=True) as s, connect(s.server.http_url) as connection:
        sending = s.callers.submit(connection.sendall, b"".join(requests))
        widths = [reply.get("width") for reply in read_replies(connection, 204)]
        sending.result()
    assert widths == [*[None] * 200, 300, 130, 300, None]


@pytest.mark.slow
def test_unread_replies_hold_their_caller_back_and_are_counted_and_dropped(
    port_settings, connect_http, monkeypatch
):
    with scene(listening=port_settings) as s, connect_http(s.server.http_url) as connection:
        send_until_blocked(connection, DESCRIPTION * 1000)
        wait_until(lambda: any(upload.is_stalled for upload in s.service.uploads._uploads.copy()))
        assert 1 << 16 < s.value("roiserve_upload_bytes") < 2 << 20
        with connect_http(s.server.http_url) as other:
            other.sendall(LIVE)
            assert next(read_replies(other, 1)) == {"live": True}
        monkeypatch.setattr(uploads, "_ABANDONED_TICKS", 1)
        wait_until(lambda: s.value("roiserve_upload_bytes") == 0)
        with suppress(ssl.SSLError):
            wait_until_closed(connection)


@pytest.mark.slow
def test_a_large_reply_is_counted_whole_until_it_is_read(port_settings, connect_http, monkeypatch):
    models = ["x" * (20 << 20)]
    monkeypatch.setattr("roiserve.api.http.detection.describe_models", lambda _: models)
    with scene(listening=port_settings) as s, connect_http(s.server.http_url) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
        wait_until(lambda: s.value("roiserve_upload_bytes") > 20 << 20)
        assert next(read_replies(connection, 1)) == {"models": models}
        wait_until(lambda: s.value("roiserve_upload_bytes") == 0)


def test_a_pipelining_caller_that_leaves_cancels_its_running_call():
    with scene() as s:
        with connect(s.server.http_url) as connection:
            connection.sendall(post_request(image(130)) + LIVE)
            wait_until(lambda: s.model.batches)
        wait_until(lambda: s.server.metric("roiserve_requests_total", code="CANCELLED") == 1)


def test_curl_may_offer_http2(tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(encode(photo(300, 200), "BMP"))
    curl = [find_program("curl"), "--silent", "--fail", "--noproxy", "*", "--http2"]
    with scene(open_gate=True) as s:
        url = f"{s.server.http_url}v1/detect"
        for header in ("Accept: */*", "Transfer-Encoding: chunked", "Expect: 100-continue"):
            twice = [*curl, "-H", header, "--data-binary", f"@{path}", "-w", "\n", url, url]
            lines = subprocess.check_output(twice).splitlines()
            assert [json.loads(line)["width"] for line in lines] == [300, 300]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (b"CONNECT localhost:80 HTTP/1.1\r\n\r\n", b"not a proxy"),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 300, b"256 lines"),
        (b"GET / HTTP/1.1\r\nx-long: " + b"a" * 66_000, b"65,536 bytes"),
        (b"hello\r\n\r\n", b"not valid HTTP"),
    ],
    ids=["connect", "many headers", "endless header", "not http"],
)
def test_a_faulty_head_is_refused(head, cause):
    with scene() as s, connect(s.server.http_url) as connection:
        connection.sendall(head)
        with HTTPResponse(connection) as response:
            response.begin()
            assert (response.status, cause in response.read()) == (400, True)
