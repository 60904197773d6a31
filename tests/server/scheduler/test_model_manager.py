"""Starting, reloading, failing and stopping."""

import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file, save_file

from roiserve.api.ports import PortSettings
from roiserve.core.errors import ModelError, RoiserveError
from roiserve.engines.hardware import choose_devices
from roiserve_client import Client
from roiserve_common.proto import SERVICE, messages
from testing.fake_engine import BREAKS_THE_DEVICE, HANGS, StandIn
from testing.seeded import encode, photo
from testing.server_process import (
    PATIENCE,
    STAND_IN,
    Server,
    free_port,
    running,
    running_server,
    wait_until,
)
from testing.server_thread import fails, health_of, image, in_loop, scene, under_load


def test_health_answers_to_each_models_name():
    with scene(StandIn(), StandIn("second")) as s:
        assert {health_of(s.channel, name) for name in ("gated", "second", "")} == {"SERVING"}
        assert list(map(s.server.http_status, ("/readyz", "/livez", "/other"))) == [200, 200, 404]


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


def test_the_thread_that_loads_a_model_ends_and_so_frees_its_openmp_team():
    with scene() as s:
        wait_until(lambda: not s.model.opened_by.is_alive())


def test_a_request_keeps_the_version_that_admitted_it():
    with scene() as s:
        old = s.queue(130, 131, 132)
        s.model.version = 2
        reloading = in_loop(s.scheduler.model_manager.reload())
        s.model.gate.set()
        reloading.result()
        for call, version in [*((call, 1) for call in old), (s.send(133), 2)]:
            assert call.result().model_digest == str(version)
            assert call.result().detections[0].box.y2 == version


def test_a_changed_folder_is_reloaded_under_load_and_a_broken_one_is_not(
    seeded_hub, model_folder, tmp_path
):
    folder, data = shutil.copytree(model_folder, tmp_path / "live"), encode(photo(200, 150))
    weights, log = folder / "heads.safetensors", tmp_path / "log"
    stored = {name: value.clone() for name, value in load_file(weights).items()}

    def replace_weights(gain):
        save_file({name: value * gain for name, value in stored.items()}, weights)

    def reloads(outcome):
        return server.metric("roiserve_reloads_total", outcome=outcome)

    with (
        log.open("w") as file,
        running_server(folder, "--watch", "--max-batch-size=2", log=file) as server,
        Client(server.address, retry_for=0) as client,
        under_load(lambda: client.detect(data), callers=2) as results,
    ):
        first = client.detect(data)
        replace_weights(0.9)
        wait_until(lambda: reloads("loaded") == 1)
        second = client.detect(data)
        assert second.model_digest != first.model_digest
        assert second.detections != first.detections
        wait_until(lambda: results[-1].model_digest == second.model_digest)

        damages = {
            "cannot read": lambda: weights.write_bytes(b"half a file"),
            "holds NaN": lambda: replace_weights(float("nan")),
            "nor a folder": lambda: shutil.rmtree(folder),
        }
        for cause, damage in damages.items():
            damage()
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda cause=cause: cause in log.read_text())
            assert client.detect(data).model_digest == second.model_digest
        assert f"version {second.model_version[:12]} goes on serving" in log.read_text()
        assert f"Reloaded live, version {second.model_version[:12]}" in log.read_text()
        assert reloads("failed") >= 3
        assert server.metric("roiserve_model_stale") == 1
        assert server.http_status("/readyz") == 200

        folder.symlink_to(model_folder)  # a rollback
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: reloads("loaded") == 2)
        assert client.detect(data).model_digest == first.model_digest
        assert server.metric("roiserve_model_info") == 1
        assert server.metric("roiserve_model_stale") == 0
    assert {one.model_digest for one in results} == {first.model_digest, second.model_digest}


def test_sigterm_turns_health_first_and_finishes_every_accepted_call(tmp_path):
    gate = tmp_path / "gate"
    with (
        running_server("m", "--drain-delay=2", program=STAND_IN, GATE=str(gate)) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, retry_for=0) as client,
        ThreadPoolExecutor(20) as callers,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        calls = [callers.submit(client.detect, image(width)) for width in range(120, 140)]
        wait_until(lambda: server.metric("roiserve_requests_in_flight") == 20)
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert (server.http_status("/readyz"), server.http_status("/livez")) == (503, 200)

        def refuses():
            try:
                return not client.list_models()
            except Exception as error:
                return error.code is grpc.StatusCode.UNAVAILABLE

        wait_until(refuses)
        threading.Event().wait(2.5)  # longer than an idle server lingers
        gate.touch()
        assert [call.result().width for call in calls] == list(range(120, 140))
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("width", "cause"), [(BREAKS_THE_DEVICE, "illegal memory access"), (HANGS, "is stuck")]
)
def test_a_failed_device_fails_health_and_ends_the_process(tmp_path, width, cause):
    settings = {"program": [sys.executable, "-m", "testing.stopped_clock"], "status": 1}
    with (
        (tmp_path / "log").open("w") as log,
        running_server("m", "--stuck-after=2", log=log, **settings) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, retry_for=0) as client,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        with fails("UNAVAILABLE", "device has failed"):
            client.detect(image(width))
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.http_status("/livez") == 503
        watch.cancel()  # on a stopped clock, the server would linger for it without end
        server.process.wait(PATIENCE)
    assert cause in (tmp_path / "log").read_text()


def test_calls_behind_a_failed_device_are_answered_too():
    with scene() as s:
        calls = s.queue(BREAKS_THE_DEVICE, 130, 70)
        s.model.gate.set()
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAVAILABLE}
        assert s.model.batches == [[BREAKS_THE_DEVICE]]


def test_stopping_waits_for_a_message_that_is_on_its_way(monkeypatch):
    monkeypatch.setattr("roiserve.service.service._SLOW_CALLER_SECONDS", PATIENCE)
    outbox = SimpleQueue()
    with scene(open_gate=True) as s:
        call = s.channel.stream_unary(f"/{SERVICE}/Detect").future(iter(outbox.get, None))
        s.send(130).result()  # so the call before it has been accepted
        s.stop()
        threading.Event().wait(2.5)  # longer than an idle server lingers
        outbox.put(messages.DetectRequest(image=image(131)).SerializeToString())
        outbox.put(None)
        assert messages.DetectResponse.FromString(call.result()).width == 131


def test_a_port_in_use_is_an_error_under_any_name():
    with scene() as s:
        taken = PortSettings("localhost", int(s.server.address.rpartition(":")[2]))
        with pytest.raises(RoiserveError, match="pass another --port"), scene(listening=taken):
            pass


def test_an_old_connection_is_replaced_and_no_call_fails():
    def wait_for_replacements(channel):
        states = []
        channel.subscribe(states.append)
        wait_until(lambda: states.count(grpc.ChannelConnectivity.READY) >= 3)
        channel.unsubscribe(states.append)

    with scene(listening=PortSettings(connection_seconds=0.2), open_gate=True) as s:
        with under_load(lambda: s.send(130).result(), callers=2):
            wait_for_replacements(s.channel)
        with under_load(lambda: s.client.detect(image(130))):
            wait_for_replacements(s.client._pool.first.channel)


def test_a_call_outlives_its_connections_age():
    with scene(listening=PortSettings(connection_seconds=0.1)) as s:
        (call,) = s.queue(130)
        threading.Event().wait(0.5)
        s.model.gate.set()
        assert call.result().width == 130


def test_several_devices_must_be_different_gpus():
    with pytest.raises(ModelError, match="different GPUs"):
        choose_devices("cpu,cpu")
