"""A server of several processes keeps the promises of one."""

import os
import resource
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens
from roiserve.core.errors import RoiserveError
from roiserve_client import Client
from roiserve_common.proto import SERVICE, messages
from testing.fake_engine import BREAKS_THE_DEVICE, BREAKS_THE_MODEL, NEVER_FITS, StandIn
from testing.seeded import encode, photo
from testing.server_process import (
    PATIENCE,
    STAND_IN,
    assert_same_detections,
    find_program,
    http_client,
    running_server,
    wait_until,
)
from testing.server_thread import fails, health_of, image, in_loop, real_source, scene

OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


def call_on(channel, width=130, timeout=None):
    method = channel.unary_unary(
        f"/{SERVICE}/Detect",
        messages.DetectRequest.SerializeToString,
        messages.DetectResponse.FromString,
    )
    return method.future(messages.DetectRequest(image=image(width)), timeout)


def channel_to_each(address, count=2):
    channels = {}
    while len(channels) < count:
        channel = grpc.insecure_channel(address, OWN_CONNECTION)
        channels.setdefault(call_on(channel).result().front_end, channel)
    return [channels[number] for number in range(count)]


def children_of(pid):
    listings = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for listing in listings for child in listing.read_text().split()]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


@pytest.fixture(scope="module")
def two_front_ends():
    with scene(StandIn(), open_gate=True, front_ends=2, requests=16) as s:
        s.channels = channel_to_each(s.server.address)
        yield s


@pytest.fixture
def s(two_front_ends):
    two_front_ends.model.batches.clear()
    yield two_front_ends
    two_front_ends.model.gate.set()
    wait_until(lambda: two_front_ends.server.metric("roiserve_admitted_bytes") == 0)


@pytest.mark.slow
def test_answers_are_those_of_one_process_masks_and_tiles_included(folder_of):
    source = real_source(folder_of("whole"))
    requests = [
        (encode(photo(260, 180)), {}),
        (encode(photo(900, 700)), {"labels": ["red"], "max_boxes": 3}),
        (encode(photo(260, 180)), {"tile": 200, "boxes_only": True, "max_boxes": 5}),
    ]
    answers = []
    for front_ends in (0, 1):
        with scene(source, front_ends=front_ends) as s, http_client(s.server.http_url) as http:
            answers.append([s.client.detect(x, min_score=0.05, **more) for x, more in requests])
            assert http.post("v1/detect?min_score=0.05", content=requests[0][0]).json()[
                "detections"
            ]
    for alone, apart in zip(*answers, strict=True):
        assert alone.detections
        assert_same_detections(apart.detections, alone.detections)
        assert apart.timings.keys() == alone.timings.keys()
    assert answers[0][0] == answers[1][0]


@pytest.mark.slow
def test_front_ends_fill_one_batch_take_turns_and_share_one_set_of_metrics(s):
    s.model.gate.clear()
    answered = s.server.metric("roiserve_requests_total", code="OK")
    calls = [call_on(s.channels[0], 130)]
    wait_until(lambda: s.model.batches)
    calls += [call_on(s.channels[0], 130) for _ in range(6)]
    wait_until(lambda: len(s.scheduler.models["gated"].queue) == 6)
    calls.append(call_on(s.channels[1], 131))
    wait_until(lambda: len(s.scheduler.models["gated"].queue) == 7)
    assert s.server.metric("roiserve_queue_depth") == 7
    assert s.server.metric("roiserve_requests_in_flight") == 8
    s.model.gate.set()
    assert [call.result().width for call in calls] == [130] * 7 + [131]
    assert sorted(s.model.batches[1]) == [130, 130, 131]
    assert s.server.metric("roiserve_requests_total", code="OK") == answered + 8
    assert s.server.scrape().count("\nprocess_start_time_seconds ") == 1


def test_the_queues_limit_is_for_the_whole_server_and_no_front_end_takes_it_all(s):
    s.model.gate.clear()
    calls = []
    for channel, refused in zip(s.channels, (6, 24), strict=True):
        calls.extend(call_on(channel) for _ in range(20))
        wait_until(lambda refused=refused: sum(call.done() for call in calls) == refused)
    assert s.server.metric("roiserve_requests_in_flight") == 16
    s.model.gate.set()
    codes = Counter(call.code().name for call in calls)
    assert codes == {"OK": 16, "RESOURCE_EXHAUSTED": 24}


def test_failures_and_cancellations_cross_over(s):
    with fails("INTERNAL", "the server's log has the cause"):
        s.client.detect(image(BREAKS_THE_MODEL))
    with fails("RESOURCE_EXHAUSTED", "even for this image alone"):
        s.client.detect(image(NEVER_FITS))
    s.model.gate.clear()
    s.model.batches.clear()
    running = call_on(s.channels[0], 130)
    wait_until(lambda: s.model.batches)
    waiting, queue = call_on(s.channels[1], 131), s.scheduler.models["gated"].queue
    wait_until(lambda: len(queue) == 1)
    assert call_on(s.channels[1], 132, timeout=0.2).code().name == "DEADLINE_EXCEEDED"
    running.cancel()
    waiting.cancel()
    wait_until(lambda: len(queue) == 0)
    s.model.gate.set()
    assert s.client.detect(image(133)).width == 133
    assert s.model.batches == [[130], [133]]


def test_one_busy_client_reaches_every_front_end_as_one_caller(s, either_client):
    with either_client(s.server.address) as client, ThreadPoolExecutor(8) as callers:
        for _ in range(3):
            client.detect(image(130))
        pool = getattr(client, "_client", client)._pool
        assert len(pool._channels) == 1
        assert len(list(callers.map(client.detect, [image(130)] * 200))) == 200
        assert {one.front_end for one in pool._channels} == {0, 1}

        s.model.gate.clear()
        calls = [callers.submit(client.detect, image(130)) for _ in range(8)]
        queue = s.scheduler.models["gated"].queue
        wait_until(lambda: len(queue) + s.scheduler.images_in_engine("gated") == 8)
        assert len({job.caller for job in queue._waiting}) == 1
        assert sorted(filter(None, pool._calls.values())) == [4, 4]
        s.model.gate.set()
        assert all(call.result() for call in calls)


@pytest.mark.parametrize("front_ends", [0, 1])
def test_a_second_server_does_not_join_the_shared_port(s, front_ends):
    same_port = PortSettings(port=int(s.server.address.rpartition(":")[2]))
    with (
        pytest.raises(RoiserveError, match=f"cannot listen on {s.server.address}"),
        scene(listening=same_port, front_ends=front_ends),
    ):
        pass


def test_a_reload_reaches_every_front_end_and_frees_the_old_version(s):
    served = s.scheduler.models["gated"]
    s.model.version += 1
    in_loop(s.scheduler.model_manager.reload()).result(PATIENCE)
    assert [call_on(one).result().model_digest for one in s.channels] == [str(s.model.version)] * 2
    assert list(served.versions) == [served.current.version.number]


@pytest.mark.slow
def test_a_front_end_that_dies_is_replaced_and_leaks_nothing(s):
    def descriptors():
        links = (Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd"))  # noqa: PTH208
        return sum("roiserve-pixels" in str(link.resolve()) for link in links)

    answered, held = s.server.metric("roiserve_requests_total", code="OK"), descriptors()
    s.model.gate.clear()
    lost, kept = [call_on(s.channels[0]) for _ in range(5)], call_on(s.channels[1], 131)
    wait_until(lambda: s.server.metric("roiserve_requests_in_flight") == 6 and s.model.batches)
    s.front_ends._handles[0].process.kill()
    assert {call.code().name for call in lost} == {"UNAVAILABLE"}
    wait_until(lambda: s.server.metric("roiserve_front_end_restarts_total") == 1)
    assert s.front_ends.in_flight == 1
    s.model.gate.set()
    assert kept.result().width == 131
    assert s.server.metric("roiserve_requests_total", code="OK") == answered + 1

    wait_until(lambda: s.server.metric("roiserve_front_ends") == 2)
    s.channels = channel_to_each(s.server.address)
    assert descriptors() == held > 0
    assert s.scheduler.models["gated"].lease_count == 2


@pytest.mark.slow
def test_models_come_and_go_and_tokens_change(tmp_path):
    found, file = [StandIn("guest")], tmp_path / "tokens"
    file.write_text("first")
    listening = PortSettings(tokens=Tokens(file))
    with scene(open_gate=True, front_ends=1, find_sources=lambda: found, listening=listening) as s:
        with fails("UNAUTHENTICATED"):
            s.client.list_models()
        file.write_text("second")
        listening.tokens.reload()

        async def tell():
            s.front_ends.send_tokens(listening.tokens)

        in_loop(tell()).result()
        found[0].gate.set()
        with Client(s.server.address, token="second") as client:
            s.server.scrape()  # which comes back only after the tokens have arrived
            assert client.detect(image(130), "guest").model == "guest"
            found.clear()
            in_loop(s.scheduler.model_manager.reload()).result(PATIENCE)
            assert [model.name for model in client.list_models()] == ["gated"]
            assert "guest" not in s.server.scrape()


@pytest.mark.slow
def test_the_command_drains_and_its_front_ends_have_no_pytorch(tmp_path):
    gate, flags = tmp_path / "gate", ("x", "--front-ends=2", "--http-port=0")
    program = [find_program("prlimit"), "--nofile=512:1024", *STAND_IN]
    with (
        running_server(*flags, program=program, GATE=str(gate)) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        children = children_of(server.process.pid)
        assert len(children) == 2
        for child in children:
            maps = Path(f"/proc/{child}/maps").read_text()
            assert ("roiserve-pixels" in maps, "libtorch" in maps, "/dev/shm" in maps) == (1, 0, 0)
            assert resource.prlimit(child, resource.RLIMIT_NOFILE) == (1024, 1024)

        assert health_of(channel) == "SERVING"
        call = call_on(channel)
        wait_until(lambda: server.metric("roiserve_requests_in_flight") == 1)
        for pid in (server.process.pid, *children):  # as systemd does
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: server.http_status("/readyz") == 503)
        gate.touch()
        assert call.result().width == 130
        assert server.process.wait(PATIENCE) == 0
    assert all(map(has_ended, children))


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("killed", -signal.SIGKILL), ("device", 1)])
def test_a_dead_scheduler_ends_the_server(ending, status):
    with running_server("x", "--front-ends=1", program=STAND_IN, status=status) as server:
        (child,) = children_of(server.process.pid)
        if ending == "killed":
            server.process.kill()
        else:
            with Client(server.address, retry_for=0) as client, fails("UNAVAILABLE", "has failed"):
                client.detect(image(BREAKS_THE_DEVICE))
        server.process.wait(PATIENCE)
        wait_until(lambda: has_ended(child))


@pytest.mark.slow
def test_a_front_end_that_hangs_is_replaced(monkeypatch):
    with scene(open_gate=True, front_ends=1) as s:
        handle = s.front_ends._handles[0]
        handle.process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(s.front_ends._watchdog, "seconds", 0.02)
            wait_until(lambda: handle.process.returncode is not None)
        with Client(s.server.address, retry_for=PATIENCE) as client:
            assert client.detect(image(130)).width == 130


@pytest.mark.slow
def test_the_server_is_unready_until_a_replacement_can_open_its_ports():
    with scene(open_gate=True, front_ends=1) as s, socket.create_server(("127.0.0.1", 0)) as taken:
        settings, health = s.front_ends._settings, s.scheduler.health
        s.front_ends._settings = replace(settings, port=taken.getsockname()[1])
        s.front_ends._handles[0].process.kill()
        wait_until(lambda: s.server.metric("roiserve_front_end_restarts_total") >= 2)
        assert (health.is_ready(), s.server.metric("roiserve_front_ends")) == (False, 0)
        s.front_ends._settings = settings
        wait_until(health.is_ready)
        with Client(s.server.address, retry_for=PATIENCE) as client:
            assert client.detect(image(130)).width == 130
