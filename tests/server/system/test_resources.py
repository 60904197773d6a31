"""What the server makes of a container's limits."""

import os

import pytest

from roiserve.system import resources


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
