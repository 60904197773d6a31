"""gRPC callers are asked to reconnect, and lose no call by it."""

import grpc

from roiserve.api.ports import PortSettings
from testing.server_process import (
    wait_until,
)
from testing.server_thread import image, scene, under_load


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
        (call,), states = s.queue(130), []
        s.channel.subscribe(states.append)
        wait_until(lambda: grpc.ChannelConnectivity.IDLE in states)  # it has been told to go
        s.channel.unsubscribe(states.append)
        s.model.gate.set()
        assert call.result().width == 130
