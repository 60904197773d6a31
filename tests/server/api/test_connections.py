"""Connections that are silent, too many, pipelined or unread, and ports that take no more."""

import json
import resource
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from roiserve.api import connections, watchdog
from roiserve.api.http import protocol
from roiserve.api.ports import PortSettings
from roiserve.api.security import load_tls
from roiserve.core.health import Health
from roiserve.service import uploads
from roiserve_client import Client
from testing.seeded import encode, photo
from testing.server_process import (
    PATIENCE,
    STAND_IN,
    find_program,
    http_client,
    running_server,
    wait_until,
)
from testing.server_thread import image, in_loop, scene

LIVE = b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n"
DESCRIPTION = b"GET /openapi.json HTTP/1.1\r\nhost: localhost\r\n\r\n"


def connect(address):
    url = urlsplit(address if "//" in address else f"//{address}")
    return socket.create_connection((url.hostname, url.port), PATIENCE)


def post(data, *headers):
    lines = ["POST /v1/detect HTTP/1.1", f"content-length: {len(data)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + data


def replies(connection, count):
    """The JSON of each of the next replies. `HTTPResponse` would read ahead, and lose some."""
    with connection.makefile("rb") as file:
        for _ in range(count):
            head = b"".join(iter(file.readline, b"\r\n"))
            yield json.loads(file.read(int(head.partition(b"content-length:")[2].split()[0])))


def wait_until_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 20):
            pass


def send_until_blocked(connection, requests):
    connection.setblocking(False)
    with suppress(BlockingIOError, ssl.SSLWantWriteError):
        while True:
            connection.sendall(requests)
    connection.settimeout(PATIENCE)


@pytest.fixture(params=["plain", "tls"])
def listening(request, pem):
    tls = load_tls(pem.server, pem.server_key, None) if request.param == "tls" else None
    return PortSettings(http_port=0, tls=tls)


@pytest.fixture
def connect_http(pem):
    def connect_to(url):
        if not url.startswith("https"):
            return connect(url)
        context = ssl.create_default_context(cafile=pem.ca)
        return context.wrap_socket(connect(url), server_hostname="localhost")

    return connect_to


def test_a_silent_connection_is_closed_on_every_port(listening, monkeypatch):
    monkeypatch.setattr(connections, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(connections, "FIRST_REQUEST_TICKS", 1)
    monkeypatch.setattr(protocol, "_IDLE_TICKS", 1 << 30)
    with scene(listening=listening) as s:
        for address in (s.server.address, s.server.http_url, s.server.metrics_url):
            with connect(address) as silent:
                wait_until_closed(silent)


def test_a_trickle_of_headers_is_cut_and_a_call_that_waits_for_the_model_is_not(monkeypatch):
    monkeypatch.setattr(connections, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(connections, "FIRST_REQUEST_TICKS", 1 << 20)
    monkeypatch.setattr(protocol, "_IDLE_TICKS", 1)

    def is_cut():
        try:
            trickling.sendall(b"a")
        except ConnectionError:
            return True

    with scene() as s, connect(s.server.http_url) as patient:
        patient.sendall(post(image(130)))
        wait_until(lambda: s.model.batches)
        with connect(s.server.http_url) as trickling:
            trickling.sendall(LIVE + b"GET /")
            wait_until(is_cut)
        s.model.gate.set()
        assert next(replies(patient, 1))["width"] == 130
        wait_until_closed(patient)


def test_when_a_port_is_full_the_idlest_gives_way_and_never_a_call(monkeypatch):
    monkeypatch.setattr(connections, "_MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "TICK_SECONDS", 1e5)
    with scene() as s, ExitStack() as stack:

        def call(width):
            connection, jobs = stack.enter_context(connect(s.server.http_url)), s.jobs
            connection.sendall(post(image(width)))
            wait_until(lambda: s.jobs > jobs)
            return connection

        calls = [call(130)]
        silent = stack.enter_context(connect(s.server.http_url))
        calls += [call(131), call(132)]
        wait_until_closed(silent)
        wait_until_closed(stack.enter_context(connect(s.server.http_url)))
        s.model.gate.set()
        assert [next(replies(one, 1))["width"] for one in calls] == [130, 131, 132]


@pytest.mark.parametrize("front_ends", [0, 1])
def test_floods_on_every_port_stay_below_the_file_limit_which_is_raised(front_ends):
    connections.raise_file_limit()
    program = [find_program("prlimit"), "--nofile=512:1024", *STAND_IN]
    flags = ["--http-port=0", f"--front-ends={front_ends}"]
    with (
        running_server(*flags, program=program) as server,
        Client(server.address) as client,
        ExitStack() as stack,
    ):
        assert client.detect(image(130)).width == 130
        for address in (server.address, server.http_url, server.metrics_url):
            for _ in range(1100):
                stack.enter_context(connect(address))
        with http_client(server.http_url) as http:
            assert http.post("v1/detect", content=image(131)).json()["width"] == 131
        assert server.http_status("/livez") == 200
        assert client.detect(image(132)).width == 132

        first = server.process.pid
        for pid in [first, *Path(f"/proc/{first}/task/{first}/children").read_text().split()]:
            assert resource.prlimit(int(pid), resource.RLIMIT_NOFILE) == (1024, 1024)
            assert len(list(Path(f"/proc/{pid}/fd").iterdir())) < 960


def test_pipelined_requests_are_answered_in_order():
    large = encode(photo(300, 200), "BMP")
    offer = ("connection: upgrade", "upgrade: h2c")
    requests = [LIVE * 200, post(large), post(image(130), *offer), post(large, *offer), LIVE]
    with scene(open_gate=True) as s, connect(s.server.http_url) as connection:
        sending = s.callers.submit(connection.sendall, b"".join(requests))
        widths = [reply.get("width") for reply in replies(connection, 204)]
        sending.result()
    assert widths == [*[None] * 200, 300, 130, 300, None]


def test_unread_replies_hold_their_caller_back_and_are_counted_and_dropped(
    listening, connect_http, monkeypatch
):
    with scene(listening=listening) as s, connect_http(s.server.http_url) as connection:
        send_until_blocked(connection, DESCRIPTION * 1000)
        wait_until(lambda: any(one.is_stalled for one in s.service.uploads._uploads.copy()))
        assert 1 << 16 < s.value("roiserve_upload_bytes") < 2 << 20
        with connect_http(s.server.http_url) as other:
            other.sendall(LIVE)
            assert next(replies(other, 1)) == {"live": True}
        monkeypatch.setattr(uploads, "_ABANDONED_TICKS", 1)
        wait_until(lambda: s.value("roiserve_upload_bytes") == 0)
        with suppress(ssl.SSLError):
            wait_until_closed(connection)


def test_a_large_reply_is_counted_whole_until_it_is_read(listening, connect_http, monkeypatch):
    models = ["x" * (20 << 20)]
    monkeypatch.setattr("roiserve.api.http.detection.describe_models", lambda _: models)
    with scene(listening=listening) as s, connect_http(s.server.http_url) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
        wait_until(lambda: s.value("roiserve_upload_bytes") > 20 << 20)
        assert next(replies(connection, 1)) == {"models": models}
        wait_until(lambda: s.value("roiserve_upload_bytes") == 0)


def test_a_pipelining_caller_that_leaves_cancels_its_running_call():
    with scene() as s:
        with connect(s.server.http_url) as connection:
            connection.sendall(post(image(130)) + LIVE)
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


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (b"CONNECT localhost:80 HTTP/1.1\r\n\r\n", b"not a proxy"),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 300, b"256 lines"),
        (b"hello\r\n\r\n", b"not valid HTTP"),
    ],
)
def test_a_faulty_head_is_refused(head, cause):
    with scene() as s, connect(s.server.http_url) as connection:
        connection.sendall(head)
        with HTTPResponse(connection) as response:
            response.begin()
            assert (response.status, cause in response.read()) == (400, True)


def test_both_ports_answer_the_watchdog(listening, monkeypatch):
    monkeypatch.setattr(connections, "FIRST_REQUEST_TICKS", 10 * PATIENCE)
    with scene(listening=listening) as s:
        for url in map(urlsplit, (s.server.http_url, f"//{s.server.address}")):
            in_loop(watchdog._probe(url.hostname, url.port)).result(PATIENCE)
        assert s.server.metric("roiserve_requests_total") == 0


def test_liveness_fails_while_a_port_accepts_nothing(monkeypatch):
    monkeypatch.setattr(watchdog, "_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(watchdog, "_STUCK_SECONDS", 0.02)
    health, changes = Health(), []
    health.subscribers.append(lambda: changes.append(health.is_live()))
    with socket.create_server(("127.0.0.1", 0)) as port:
        watching = in_loop(watchdog.watch_port(f"127.0.0.1:{port.getsockname()[1]}", health))
        port.accept()[0].close()
        wait_until(lambda: changes)
        assert changes == [False]
        for _ in range(2):  # the probe that timed out, and the one that took its place
            port.accept()[0].close()
        wait_until(lambda: True in changes)
        watching.cancel()
