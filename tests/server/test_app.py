"""The server's defaults, its start, its draining, and its end after a failure."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from roiserve.api.ports import PortSettings
from roiserve.app import default_front_ends
from roiserve.core.errors import RoiserveError
from roiserve_client import Client
from roiserve_common.proto import SERVICE, messages
from testing.fake_engine import HANGS, StandIn
from testing.server_process import (
    PATIENCE,
    STAND_IN,
    Server,
    free_port,
    running,
    running_server,
    wait_until,
)
from testing.server_thread import fails, health_of, image, scene, skip_time
from testing.stopped_clock import STEP_SECONDS, STOPPED_CLOCK, advance_until


def test_the_default_follows_the_device_and_the_cores():
    counts = [default_front_ends("cuda", cores) for cores in (2, 4, 9, 16, 96)]
    assert (default_front_ends("cpu", 96), counts) == (0, [0, 2, 4, 8, 8])


@pytest.mark.slow
def test_health_answers_to_each_models_name():
    with scene(StandIn(), StandIn("second")) as s:
        assert {health_of(s.channel, name) for name in ("gated", "second", "")} == {"SERVING"}
        assert list(map(s.server.http_status, ("/readyz", "/livez", "/other"))) == [200, 200, 404]


@pytest.mark.slow
def test_the_grpc_port_opens_only_when_the_models_are_ready(tmp_path):
    port, probes = free_port(), free_port()
    command = [*STAND_IN, "serve", f"--port={port}", f"--metrics-port={probes}"]
    server = Server(f"127.0.0.1:{port}", f"http://127.0.0.1:{probes}/metrics")
    with running("env", f"WARM_UP_GATE={tmp_path / 'gate'}", *command, port=probes):
        assert (server.http_status("/livez"), server.http_status("/readyz")) == (200, 503)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        (tmp_path / "gate").touch()
        wait_until(lambda: server.http_status("/readyz") == 200)
        with Client(server.address, retry_for=0) as client:
            assert client.list_models()[0].name == "rfcn-voc"


@pytest.mark.slow
def test_sigterm_turns_health_first_and_finishes_every_accepted_call(tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "log"
    flags = ["m", f"--drain-delay={5 * STEP_SECONDS}", "--log-requests"]
    with (
        log.open("w") as file,
        running_server(*flags, program=STOPPED_CLOCK, log=file, GATE=str(gate)) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, retry_for=0) as client,
        ThreadPoolExecutor(20) as callers,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "m has not changed" in log.read_text())
        calls = [callers.submit(client.detect, image(width)) for width in range(120, 140)]
        wait_until(lambda: server.metric("roiserve_requests_in_flight") == 20)
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert (server.http_status("/readyz"), server.http_status("/livez")) == (503, 200)
        assert client.list_models()  # calls are still taken, until the delay has passed

        def refuses():
            try:
                return not client.list_models()
            except Exception as error:
                return error.code is grpc.StatusCode.UNAVAILABLE

        advance_until(server, refuses)
        gate.touch()
        assert [call.result().width for call in calls] == list(range(120, 140))
        watch.cancel()  # on a stopped clock, the server would linger for it without end
        assert server.process.wait(PATIENCE) == 0
    assert log.read_text().count("code=OK") == 20


@pytest.mark.slow
def test_a_stuck_device_fails_health_and_ends_the_process(tmp_path):
    flags = ["m", f"--stuck-after={100 * STEP_SECONDS}", "--log-format=json"]
    with (
        (tmp_path / "log").open("w") as log,
        running_server(*flags, log=log, program=STOPPED_CLOCK, status=1) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, retry_for=0) as client,
        ThreadPoolExecutor(1) as caller,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        call = caller.submit(client.detect, image(HANGS))
        advance_until(server, call.done)
        with fails("UNAVAILABLE", "device has failed"):
            call.result()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.http_status("/livez") == 503
        watch.cancel()  # on a stopped clock, the server would linger for it without end
        server.process.wait(PATIENCE)
    lines = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert [line["code"] for line in lines if "code" in line] == ["UNAVAILABLE"]
    assert "is stuck" in lines[-1]["message"]


@pytest.mark.slow
def test_stopping_waits_for_an_admitted_call_however_long_it_takes():
    with scene() as s:
        (call,) = s.queue(130)
        s.stop()
        wait_until(s.service.closing.is_set)
        skip_time(100)
        s.model.gate.set()
        assert call.result().width == 130


@pytest.mark.slow
def test_stopping_waits_for_a_message_that_is_on_its_way(monkeypatch):
    monkeypatch.setattr("roiserve.service.service._SLOW_CALLER_SECONDS", PATIENCE)
    outbox = SimpleQueue()
    with scene(open_gate=True) as s:
        call = s.channel.stream_unary(f"/{SERVICE}/Detect").future(iter(outbox.get, None))
        s.send(130).result()  # so the call before it has been accepted
        s.stop()
        wait_until(s.service.closing.is_set)
        skip_time(3)  # longer than an idle server lingers
        outbox.put(messages.DetectRequest(image=image(131)).SerializeToString())
        outbox.put(None)
        assert messages.DetectResponse.FromString(call.result()).width == 131


@pytest.mark.slow
def test_a_port_in_use_is_an_error_under_any_name():
    with scene() as s:
        taken = PortSettings("localhost", int(s.server.address.rpartition(":")[2]))
        with pytest.raises(RoiserveError, match="pass another --port"), scene(listening=taken):
            pass
