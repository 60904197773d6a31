"""The probes on the metrics port."""

import threading

import pytest

from roiserve.system import heartbeat
from testing.server_process import PATIENCE, wait_until
from testing.server_thread import in_loop, scene


@pytest.mark.slow
def test_the_probes_notice_a_stuck_event_loop(monkeypatch):
    async def stick():
        assert unstuck.wait(PATIENCE)

    unstuck = threading.Event()
    monkeypatch.setattr(heartbeat, "_STUCK_SECONDS", 0.01)
    with scene() as s:
        stuck = in_loop(stick())
        try:
            wait_until(lambda: s.server.http_status("/livez") == 503)
            assert s.server.http_status("/readyz") == 503
        finally:
            unstuck.set()
        stuck.result()
        wait_until(lambda: s.server.http_status("/livez") == 200)
