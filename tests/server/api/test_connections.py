"""Connections that are silent, or too many."""

import resource
from contextlib import ExitStack
from pathlib import Path

import pytest

from roiserve.api import connections
from roiserve.api.http import protocol
from roiserve_client import Client
from testing.raw_http import LIVE, connect, post_request, read_replies, wait_until_closed
from testing.server_process import STAND_IN, find_program, http_client, running_server, wait_until
from testing.server_thread import image, scene


@pytest.mark.slow
def test_a_silent_connection_is_closed_on_every_port(port_settings, monkeypatch):
    monkeypatch.setattr(connections, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(connections, "FIRST_REQUEST_TICKS", 1)
    monkeypatch.setattr(protocol, "_IDLE_TICKS", 1 << 30)
    with scene(listening=port_settings) as s:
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
        patient.sendall(post_request(image(130)))
        wait_until(lambda: s.model.batches)
        with connect(s.server.http_url) as trickling:
            trickling.sendall(LIVE + b"GET /")
            wait_until(is_cut)
        s.model.gate.set()
        assert next(read_replies(patient, 1))["width"] == 130
        wait_until_closed(patient)


def test_when_a_port_is_full_the_idlest_gives_way_and_never_a_call(monkeypatch):
    monkeypatch.setattr(connections, "_MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "TICK_SECONDS", 1e5)
    with scene() as s, ExitStack() as stack:

        def call(width):
            connection, jobs = stack.enter_context(connect(s.server.http_url)), s.jobs
            connection.sendall(post_request(image(width)))
            wait_until(lambda: s.jobs > jobs)
            return connection

        calls = [call(130)]
        silent = stack.enter_context(connect(s.server.http_url))
        calls += [call(131), call(132)]
        wait_until_closed(silent)
        wait_until_closed(stack.enter_context(connect(s.server.http_url)))
        s.model.gate.set()
        assert [next(read_replies(call, 1))["width"] for call in calls] == [130, 131, 132]


@pytest.mark.slow
def test_floods_on_every_port_stay_below_the_file_limit_which_is_raised():
    connections.raise_file_limit()
    program = [find_program("prlimit"), "--nofile=512:1024", *STAND_IN]
    with (
        running_server("--http-port=0", program=program) as server,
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

        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
        assert len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 960
