"""The gRPC port's options."""

import socket
import threading
from collections import Counter

import grpc
import pytest

from roiserve.api.ports import PortSettings
from roiserve_common.proto import SERVICE, messages
from testing.server_process import (
    PATIENCE,
    wait_until,
)
from testing.server_thread import image, in_loop, scene, under_load

OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


@pytest.mark.slow
def test_every_call_of_a_burst_is_answered_or_refused_and_counted():
    async def stall_the_loop():
        while len(calls) < sum(bursts):
            threading.Event().wait(0.01)

    # One connection has more than it may carry at once, and gRPC would queue 3,000 in all.
    calls, bursts = [], (2100, 1100)
    request = messages.DetectRequest(image=image(130)).SerializeToString()
    with scene(open_gate=True, requests=8) as s:
        channels = [grpc.insecure_channel(s.server.address, OWN_CONNECTION) for _ in range(2)]
        detects = [channel.unary_unary(f"/{SERVICE}/Detect") for channel in channels]
        assert all(detect(request) for detect in detects)
        in_loop(stall_the_loop())
        for detect, count in zip(detects, bursts, strict=True):
            calls.extend(detect.future(request) for _ in range(count))
        codes = Counter(call.code().name for call in calls)
        assert codes.keys() <= {"OK", "RESOURCE_EXHAUSTED"}
        assert s.server.metric("roiserve_requests_total") == 2 + sum(bursts)


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_old_connection_is_replaced_and_no_call_fails():
    def wait_for_replacements(channel):
        states = []
        channel.subscribe(states.append)
        wait_until(lambda: states.count(grpc.ChannelConnectivity.READY) >= 3)
        channel.unsubscribe(states.append)

    with scene(listening=PortSettings(max_connection_age_seconds=0.2), open_gate=True) as s:
        with under_load(lambda: s.send(130).result(), callers=2):
            wait_for_replacements(s.channel)
        with under_load(lambda: s.client.detect(image(130))):
            wait_for_replacements(s.client._pool.first.channel)


def test_a_call_outlives_its_connections_age():
    with scene(listening=PortSettings(max_connection_age_seconds=0.1)) as s:
        (call,), states = s.queue(130), []
        s.channel.subscribe(states.append)
        wait_until(lambda: grpc.ChannelConnectivity.IDLE in states)  # it has been told to go
        s.channel.unsubscribe(states.append)
        s.model.gate.set()
        assert call.result().width == 130
