"""The watchdog of the ports."""

import socket
from urllib.parse import urlsplit

from roiserve.api import connections, watchdog
from roiserve.core.health import Health
from testing.server_process import PATIENCE, wait_until
from testing.server_thread import in_loop, scene


def test_both_ports_answer_the_watchdog(port_settings, monkeypatch):
    monkeypatch.setattr(connections, "FIRST_REQUEST_TICKS", 10 * PATIENCE)
    with scene(listening=port_settings) as s:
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
