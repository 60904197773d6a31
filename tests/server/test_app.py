"""What the process's surroundings can do to it: stalled logs, pauses, signals and networks."""

import asyncio
import errno
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from roiserve.api import ports
from roiserve.core.errors import ModelError, RoiserveError
from roiserve.scheduler.watchdog import Watchdog
from roiserve.store import hub
from roiserve.system import heartbeat
from roiserve.system.files import whole_folder
from roiserve.system.subprocesses import child_command
from roiserve_client import Client
from testing.server_process import (
    PATIENCE,
    ROISERVE,
    STAND_IN,
    Server,
    free_port,
    running,
    running_server,
    wait_until,
)
from testing.server_thread import image, in_loop, scene


def test_a_log_that_nobody_reads_costs_lines_and_no_calls():
    flags = ["m", "--log-format=json"]
    with (
        running_server(*flags, program=STAND_IN, log=subprocess.PIPE) as server,
        Client(server.address) as client,
    ):
        for _ in range(2):  # 11,008 lines, which is more than the pipe and the log's queue hold
            assert len(client.detect_batch([b""] * 5504)) == 5504
        assert client.detect(image(130)).width == 130
        lines = []
        reader = threading.Thread(target=lambda: lines.extend(server.process.stderr))
        reader.start()
        wait_until(lambda: client.detect(image(130)) and "lines were dropped" in "".join(lines))
    reader.join()


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_closed_or_broken_output_does_not_end_the_server(redirection):
    port, probes = free_port(), free_port()
    command = [*STAND_IN, "serve", f"--port={port}", f"--metrics-port={probes}", "--log-requests"]
    command.append("--drain-delay=0")
    with running("sh", "-c", f'exec "$@" {redirection}', "sh", *command, port=port):
        for _ in range(3):
            with Client(f"127.0.0.1:{port}") as client:
                assert client.detect(image(130)).width == 130
        assert Server("", f"http://127.0.0.1:{probes}/").http_status("/livez") == 200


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


def test_a_pause_of_any_length_is_not_taken_for_a_stuck_engine():
    async def pause_during_a_batch():
        loop, watchdog, work = asyncio.get_running_loop(), Watchdog(1000), asyncio.Event()
        watching = asyncio.create_task(watchdog.watch(work.wait()))
        await asyncio.sleep(0)
        real_time = loop.time
        loop.time = lambda: real_time() + 1e6
        for _ in range(100):
            await asyncio.sleep(0)
        work.set()
        return await watching

    assert asyncio.run(pause_during_a_batch())


def test_a_variable_that_kubernetes_sets_for_a_service_is_ignored():
    link = "tcp://10.96.0.7:50051"
    variables = {"ROISERVE_HTTP_PORT": link, "ROISERVE_PORT": link}
    with running_server("m", program=STAND_IN, **variables) as server:
        assert server.http_status("/readyz") == 200


def test_every_address_means_both_families_as_it_does_for_grpc():
    loopbacks = ["127.0.0.1", *(["::1"] if socket.has_dualstack_ipv6() else [])]
    with ports.listen("0.0.0.0", 0, "--metrics-port") as listener:
        for host in loopbacks:
            with socket.create_connection((host, listener.getsockname()[1])):
                assert listener.accept()[1][0].endswith(host)


def test_a_client_may_ping_an_idle_connection_as_often_as_it_likes():
    def frame(kind, flags=0, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + bytes(4) + payload

    settings, ping, goaway = 4, 6, 7
    with (
        scene() as s,
        socket.create_connection(s.server.address.split(":"), PATIENCE) as connection,
    ):
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
        replies = connection.makefile("rb")
        for number in range(10):
            connection.sendall(frame(ping, payload=number.to_bytes(8)))
            while True:
                header = replies.read(9)
                payload = replies.read(int.from_bytes(header[:3]))
                assert header[3] != goaway, payload
                if (header[3], header[4], payload) == (ping, 1, number.to_bytes(8)):
                    break


FILL_AND_WAIT = """
import sys, time
from pathlib import Path
from roiserve.system.files import whole_folder
with whole_folder(Path(sys.argv[1])) as staging:
    (staging / "half").touch()
    print(flush=True)
    time.sleep(1e4)
"""


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_run_does_not_block_its_rerun_but_a_live_one_does(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        (out / f".{'0' * 32}.partial").mkdir(parents=True)  # as a release has left it
    with subprocess.Popen(
        [sys.executable, "-c", FILL_AND_WAIT, out], stdout=subprocess.PIPE
    ) as run:
        try:
            run.stdout.readline()
            with pytest.raises(RoiserveError, match="another process"), whole_folder(out):
                pass
        finally:
            run.kill()
    with whole_folder(out) as staging:
        (staging / "whole").touch()
    assert sorted(tmp_path.rglob("*")) == [out, out / "whole"]


def test_sigterm_ends_an_export_and_leaves_nothing(seeded_hub, model_folder, tmp_path):
    with subprocess.Popen([*ROISERVE, "export", model_folder, "--out", tmp_path / "out"]) as run:
        wait_until(lambda: any(tmp_path.iterdir()))
        run.terminate()
        assert run.wait(PATIENCE) == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


def test_a_child_ends_with_its_parent(tmp_path):
    (tmp_path / "waiting.py").write_text("import time; print(flush=True); time.sleep(1e4)")
    start = f"import subprocess; from {child_command.__module__} import child_command; "
    start += "subprocess.run(child_command('waiting'))"
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", start], stdout=subprocess.PIPE, env=variables
    ) as run:
        assert run.stdout.readline() == b"\n"
        run.kill()
        assert run.communicate(timeout=PATIENCE)[0] == b""  # the pipe ends only with the child


@pytest.mark.parametrize("fault", [errno.EACCES, errno.EROFS, errno.ENOSPC])
def test_an_unwritable_hub_cache_is_named_as_such(monkeypatch, fault):
    def download(*_, **__):
        raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(ModelError, match=f"{os.strerror(fault)}. Set HF_HUB_CACHE"):
        hub.load_backbone(hub.DETR_RESNET_50)
