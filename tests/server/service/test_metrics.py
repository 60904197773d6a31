"""What the metrics and the log say, and what the server makes of a container's limits."""

import json
import os

import grpc
import pytest

from roiserve.system import resources
from roiserve_common.proto import SERVICE, messages
from testing.fake_engine import BREAKS_THE_MODEL
from testing.server_process import STAND_IN, running_server
from testing.server_thread import image, scene


def test_the_metrics_have_the_values_of_a_known_scene():
    with scene(requests=4) as s:
        calls = s.queue(150, 150, 150, 150)  # each is resized to 128 by 85, on 128 by 96
        assert s.send(150).code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert s.value("roiserve_queue_depth", model="gated") == 3
        s.model.gate.set()
        assert all(call.result() for call in calls)
        s.client.detect_batch([b"hello"])
        s.client.detect_batch([image(150)], min_score=7)
        for name, labels, value in [
            ("queue_depth", {}, 0),
            ("model_ready", {}, 1),
            ("canvas_pixels_total", {}, 4 * 128 * 96),
            ("padding_pixels_total", {}, 4 * 128 * 11),
            ("detections_total", {"label": "red"}, 4),
            *(
                ("refusals_total", {"reason": r}, 1)
                for r in ("queue_full", "bad_image", "bad_request")
            ),
        ]:
            assert s.value(f"roiserve_{name}", model="gated", **labels) == value, name
        assert s.server.metric("roiserve_refusals_total") == 3
        first = s.value("roiserve_stage_duration_seconds_sum", model="gated", stage="infer")
        assert 0 < s.value("roiserve_engine_busy_seconds_total", device="cpu") <= first


def test_json_logs_carry_the_requests_id(tmp_path):
    def detect(width, given=None):
        request = messages.DetectRequest(image=image(width)).SerializeToString()
        metadata = [("x-request-id", given)] if given else []
        call = channel.unary_unary(f"/{SERVICE}/Detect").future(request, metadata=metadata)
        return dict(call.trailing_metadata())["x-request-id"]

    with (
        (tmp_path / "log").open("w") as log,
        running_server("m", "--log-format=json", program=STAND_IN, log=log) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        ids = [detect(130, "mine-1"), detect(130, 'x" level=error'), detect(BREAKS_THE_MODEL)]
    text = (tmp_path / "log").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert ids[0] == "mine-1"
    assert len(set(ids)) == 3
    assert "level=error" not in text
    answered = [(one["request_id"], one["model"], one["code"]) for one in lines if "code" in one]
    assert answered == list(zip(ids, "mmm", ["OK", "OK", "INTERNAL"], strict=True))
    (failure,) = (one for one in lines if one["level"] == "error")
    assert failure["request_id"] == ids[2]
    assert "a detail for the log alone" in failure["exception"]


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000\n", "memory.max": "2000000\n"}, 2, 2_000_000),
        ("0::/", {"cpu.max": "max 100000\n", "memory.max": "max\n"}, 64, None),
        (
            "0::/pod/own",
            {"pod/cpu.max": "50000 100000", "pod/own/memory.max": "9", "memory.max": "7"},
            1,
            7,
        ),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5",
            },
            3,
            5,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
    ids=["v2", "v2 unlimited", "v2 nested", "v1", "v1 unlimited"],
)
def test_a_containers_limits_are_read(tmp_path, monkeypatch, groups, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.cores(tmp_path) == cores
    assert resources.memory_bytes(tmp_path) == (memory or resources.memory_bytes(tmp_path / "none"))


def test_threads_follow_the_limit_unless_they_are_given(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(resources, "cores", lambda: 3)
    for given, expected in [({}, "3"), ({"OMP_NUM_THREADS": "5"}, "5")]:
        monkeypatch.setattr(os, "environ", given)
        resources.limit_threads()
        assert given["OMP_NUM_THREADS"] == expected


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "50000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_idle_threads_spin_briefly_unless_told_otherwise(monkeypatch, given, spins):
    monkeypatch.setattr(os, "environ", given)
    resources.limit_threads()
    assert given.get("GOMP_SPINCOUNT") == spins
