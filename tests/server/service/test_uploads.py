"""Messages on their way in, from stock clients over links that stall."""

import socket
from collections import Counter
from contextlib import contextmanager
from urllib.parse import urlsplit

import grpc
import pytest
from PIL import Image

from roiserve.api.ports import PortSettings
from roiserve.api.security import load_tls
from roiserve.service import uploads
from roiserve_client import Client, Error
from roiserve_common.proto import SERVICE, messages
from testing import http_client
from testing.relay import Link, relay
from testing.seeded import encode
from testing.server_process import PATIENCE, wait_until
from testing.server_thread import fails, image, in_loop, scene

MIB = 1 << 20
LIMIT = 16 * MIB
LARGE = encode(Image.new("RGB", (2000, 1400)), "BMP")  # 8 MiB
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


@pytest.fixture
def s(monkeypatch):
    """A server whose uploads may hold 16 MiB."""
    monkeypatch.setattr(uploads, "MIN_BYTES", LIMIT)
    with scene(bytes=2 * LIMIT, open_gate=True) as opened:
        yield opened


@contextmanager
def through_relay(address, **link):
    through = relay(address, Link(**link))
    try:
        yield in_loop(through.__aenter__()).result()
    finally:
        in_loop(through.__aexit__(None, None, None)).result()


def shed_count(s):
    return s.server.metric("roiserve_refusals_total", reason="upload_shed")


def upload_bytes(s):
    return s.value("roiserve_upload_bytes")


def post(address, data):
    async def status():
        try:
            await http_client.detect(f"http://{address}", data)
        except Error as error:
            return error.code.name
        return "OK"

    return in_loop(status())


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        f"/{SERVICE}/Detect",
        f"/{SERVICE}/BatchDetect",
        f"/{SERVICE}/StreamDetect",
        f"/{SERVICE}/ListModels",
        "/inference.GRPCInferenceService/ModelInfer",
        "/inference.GRPCInferenceService/ModelStreamInfer",
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_no_method_can_hold_more_than_the_limit(s, method):
    with through_relay(s.server.address, stall_after_bytes=6 * MIB) as address:
        channels = [grpc.insecure_channel(address, OWN_CONNECTION) for _ in range(5)]
        calls = [channel.unary_unary(method).future(LARGE) for channel in channels]
        wait_until(lambda: sum(call.done() for call in calls) >= 3 and upload_bytes(s) >= 6 * MIB)
        wait_until(lambda: upload_bytes(s) <= LIMIT)
        codes = {call.code() for call in calls if call.done()}
        assert codes == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert s.client.detect(image(130)).width == 130
        for channel in channels:
            channel.close()
    wait_until(lambda: upload_bytes(s) == 0)


@pytest.mark.slow
def test_uploads_that_share_a_connection_are_counted_together(s):
    request = messages.DetectRequest(image=LARGE).SerializeToString()
    with (
        through_relay(s.server.address, stall_after_bytes=7 * MIB) as address,
        grpc.insecure_channel(address) as channel,
    ):
        calls = [channel.unary_unary(f"/{SERVICE}/Detect").future(request) for _ in range(6)]
        wait_until(lambda: upload_bytes(s) == pytest.approx(7 * MIB, rel=0.1))
        assert not any(call.done() for call in calls)
    assert shed_count(s) == 0


def test_bytes_are_counted_behind_tls_and_ipv6(pem):
    tls = load_tls(pem.server, pem.server_key, None)
    credentials = grpc.ssl_channel_credentials(pem.ca.read_bytes())
    host = "::1" if socket.has_dualstack_ipv6() else "127.0.0.1"
    with (
        scene(listening=PortSettings(host, tls=tls)) as s,
        through_relay(
            s.server.address.replace("[", "").replace("]", ""), stall_after_bytes=4 * MIB
        ) as address,
        grpc.secure_channel(address, credentials) as channel,
    ):
        call = channel.unary_unary(f"/{SERVICE}/Detect").future(LARGE)
        wait_until(lambda: upload_bytes(s) == pytest.approx(4 * MIB, rel=0.1))
        assert not call.done()


@pytest.mark.slow
def test_stalled_http_uploads_are_shed_and_counted(s):
    with through_relay(urlsplit(s.server.http_url).netloc, stall_after_bytes=6 * MIB) as address:
        calls = [post(address, LARGE) for _ in range(5)]
        wait_until(lambda: sum(call.done() for call in calls) >= 3)
        assert {call.result() for call in calls if call.done()} == {"RESOURCE_EXHAUSTED"}
        assert shed_count(s) >= 3
    wait_until(lambda: upload_bytes(s) == 0)


@pytest.mark.slow
def test_a_stalled_upload_gives_way_to_a_newer_one_that_moves(s):
    def all_have_stalled():
        return [one.is_stalled for one in s.service.uploads._uploads.copy()] == [True, True]

    at = urlsplit(s.server.http_url).netloc
    with (
        through_relay(at, stall_after_bytes=7 * MIB) as stalling,
        through_relay(at, bytes_per_second=2e7) as steady,
    ):
        stalled = [post(stalling, LARGE) for _ in range(2)]
        wait_until(lambda: upload_bytes(s) >= 14 * MIB and all_have_stalled())
        assert post(steady, LARGE).result(PATIENCE) == "OK"
        assert "RESOURCE_EXHAUSTED" in [call.result() for call in stalled if call.done()]


@pytest.mark.slow
def test_an_abandoned_upload_ends_though_there_is_room_but_an_idle_stream_stays(s, monkeypatch):
    def frames():
        yield image(130)
        wait_until(lambda: shed_count(s) == 1)
        yield image(131)

    answers = s.client.detect_stream(frames())
    assert next(answers).width == 130
    monkeypatch.setattr(uploads, "_ABANDONED_TICKS", 3)
    with (
        through_relay(s.server.address, stall_after_bytes=MIB) as address,
        Client(address) as client,
        fails("RESOURCE_EXHAUSTED", "stopped coming"),
    ):
        client.detect(LARGE)
    assert [one.width for one in answers] == [131]


@pytest.mark.slow
def test_many_slow_and_steady_senders_are_all_answered(s):
    small = encode(Image.new("RGB", (200, 200)), "BMP")
    request = messages.DetectRequest(image=small).SerializeToString()
    with (
        through_relay(s.server.address, bytes_per_second=1e5) as address,
        through_relay(urlsplit(s.server.http_url).netloc, bytes_per_second=1e5) as http_address,
    ):
        channels = [grpc.insecure_channel(address, OWN_CONNECTION) for _ in range(25)]
        calls = [one.unary_unary(f"/{SERVICE}/Detect").future(request) for one in channels]
        posts = [post(http_address, small) for _ in range(25)]
        statuses = [call.code().name for call in calls] + [one.result() for one in posts]
    assert statuses == ["OK"] * 50


@pytest.mark.slow
def test_a_long_lived_connection_is_not_blamed_for_what_it_has_delivered(s):
    answers = s.client.detect_stream([LARGE] * 12, read_ahead=1)
    assert [one.width for one in answers] == [2000] * 12
    assert (shed_count(s), upload_bytes(s)) == (0, 0)


@pytest.mark.slow
def test_large_images_leave_room_in_the_queue_for_small_ones():
    with scene(bytes=34 * MIB) as s:
        request = messages.DetectRequest(image=LARGE).SerializeToString()
        detect = s.channel.unary_unary(f"/{SERVICE}/Detect")
        calls = [detect.future(request) for _ in range(4)]
        wait_until(lambda: s.jobs == 3 and any(call.done() for call in calls))
        (small,) = s.queue(130)
        s.model.gate.set()
        assert Counter(call.code().name for call in calls) == {"OK": 3, "RESOURCE_EXHAUSTED": 1}
        assert small.result().width == 130
