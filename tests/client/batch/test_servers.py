"""`batch` and `detect` against real servers that are busy, broken, replaced or away."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import grpc
import pytest

from roiserve.api.ports import PortSettings
from roiserve_client import Client, Error, _patient_client
from roiserve_client._patient_client import PatientClient, is_busy
from roiserve_client.cli import run_command, sources
from roiserve_common import image_files
from testing.batch_jobs import read_rows, write_sheets
from testing.fake_engine import BREAKS_THE_DEVICE, BREAKS_THE_MODEL, NEVER_FITS, StandIn
from testing.pdfs import detect_ink, save_scan, sheet
from testing.server_process import PATIENCE, free_port, wait_until
from testing.server_thread import fails, image, scene


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_patient_client, "_LONGEST_PAUSE", 0.05)


def write_images(*widths):
    Path("in").mkdir(exist_ok=True)
    for width in widths:
        Path(f"in/{width}.png").write_bytes(image(width))


def batch(*arguments):
    return run_command("roiserve", "batch", ["in", "--out=out", *arguments])


def at(s):
    return f"--server={s.server.address}"


def test_only_a_bad_file_gets_an_error():
    write_images(BREAKS_THE_MODEL, NEVER_FITS, *range(200, 230))
    Path("in/0.png").write_bytes(b"no image")
    with scene(StandIn(batch_size=1), open_gate=True) as s:
        assert batch(at(s)) == 1
        version = s.client.list_models()[0].version
    rows = read_rows("out")
    assert [row["code"] for row in rows[:3]] == [
        "INVALID_ARGUMENT",
        "INTERNAL",
        "RESOURCE_EXHAUSTED",
    ]
    assert [row["width"] for row in rows[3:]] == list(range(200, 230))
    assert {row["model_version"] for row in rows} == {version}


def test_a_full_queue_is_waited_for():
    write_images(*range(200, 220))
    with scene(requests=2) as s:
        job = s.callers.submit(batch, at(s))
        wait_until(
            lambda: s.server.metric("roiserve_requests_total", code="RESOURCE_EXHAUSTED") > 40
        )
        s.model.gate.set()
        assert job.result(PATIENCE) == 0
    assert [row["width"] for row in read_rows("out")] == list(range(200, 220))


def test_an_image_that_can_never_fit_is_not_waited_for():
    with scene(open_gate=True, bytes=1000) as s, pytest.raises(Error) as failure:
        s.client.detect(image(200))
    assert failure.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert not is_busy(failure.value)


def test_calls_are_shared_among_the_servers_that_are_there(dead_address):
    write_images(*range(200, 230))
    with scene() as one, scene() as other:
        servers = f"--server={dead_address}", at(one), at(other)
        job = one.callers.submit(batch, *servers, "--concurrency=4")
        wait_until(lambda: one.jobs + other.jobs == 12)
        assert min(one.jobs, other.jobs) >= 4
        one.model.gate.set()
        other.model.gate.set()
        assert job.result(PATIENCE) == 0
    assert [row["width"] for row in read_rows("out")] == list(range(200, 230))


def test_a_mistyped_option_fails_no_file_and_leaves_the_folder_free():
    write_images(200, 201)
    with scene(open_gate=True) as s:
        with fails("INVALID_ARGUMENT", "rde"):
            batch(at(s), "--label=rde")
        assert batch(at(s), "--label=red") == 0
    assert [row["width"] for row in read_rows("out")] == [200, 201]


def test_another_version_is_refused_on_resuming_and_among_servers():
    write_images(200)
    newer = StandIn()
    newer.version = 2
    with scene(open_gate=True) as old, scene(newer, open_gate=True) as new:
        batch(at(old))
        write_images(*range(201, 220))
        with fails("INVALID_ARGUMENT", "would mix results whose model_version"):
            batch(at(new))
        old.model.gate.clear()  # so that it cannot take every file
        with fails("FAILED_PRECONDITION", "a server has version"):
            batch(at(old), at(new))
    assert len({row["model_version"] for row in read_rows("out")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["batch", "--out=out", "--concurrency=4"], ["detect", "--json"]]
)
def test_a_restart_is_waited_out(command, caplog, capsys):
    write_images(*range(200, 260))
    with ThreadPoolExecutor(1) as thread:
        with scene() as s:
            job = thread.submit(run_command, "roiserve", command[0], ["in", *command[1:], at(s)])
            wait_until(lambda: s.jobs)
            s.stop()
            wait_until(lambda: s.server.http_status("/readyz") != 200)
        wait_until(lambda: "waiting, since no server is ready" in caplog.text)
        port = int(s.server.address.rpartition(":")[2])
        with scene(open_gate=True, listening=PortSettings(port=port)):
            assert job.result(PATIENCE) == 0
    rows = read_rows("out") or json.loads(capsys.readouterr().out)
    assert [row["width"] for row in rows] == list(range(200, 260))


@pytest.mark.slow
def test_a_file_that_crashes_the_server_does_not_hold_up_the_others(capsys):
    write_images(BREAKS_THE_DEVICE, *range(200, 220))
    listening, crashes = PortSettings(port=free_port()), 0
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(batch, f"--server=127.0.0.1:{listening.port}")
        while not job.done():
            with scene(open_gate=True, listening=listening) as s:
                wait_until(lambda: job.done() or BREAKS_THE_DEVICE in chain(*s.model.batches))
                wait_until(lambda: job.done() or s.server.http_status("/readyz") != 200)
                crashes += BREAKS_THE_DEVICE in chain(*s.model.batches)
    assert job.result() == 1
    assert 2 <= crashes <= 4
    assert [row["width"] for row in read_rows("out")] == list(range(200, 220))
    said = capsys.readouterr().err
    assert f"{BREAKS_THE_DEVICE}.png is left for the next run: the server goes away" in said


def test_once_patience_runs_out_no_later_call_waits(dead_address):
    with PatientClient([Client(dead_address, retry_for=0)], patience=0) as client:
        with fails("UNAVAILABLE"):
            client.detect(image(200))
        client._servers.clear()
        with fails("UNAVAILABLE", "no server is ready"):
            client.detect(image(200))


def test_detect_prints_rows_before_it_has_listed_every_folder(tmp_path, monkeypatch, capsys):
    files = [*write_sheets(tmp_path / "in/a", 300), *write_sheets(tmp_path / "in/b", 2)]
    scan = save_scan(tmp_path / "in/b/scan.tif", [sheet(), sheet()])
    printed, files_below = [], image_files.files_below

    def slow_to_list(folder, *more):
        if folder.name == "b":
            wait_until(lambda: printed.append(capsys.readouterr().out) or any(printed))
        return files_below(folder, *more)

    monkeypatch.setattr(image_files, "files_below", slow_to_list)
    monkeypatch.setattr(sources, "_FILES_AHEAD", 3)
    assert detect_ink(tmp_path / "in") == 0
    rows = [line.split() for line in "".join([*printed, capsys.readouterr().out]).splitlines()]
    assert [row[0] for row in rows] == ["file", *files, "file", str(scan), str(scan)]
    assert [row[1] for row in rows[-3:]] == ["page", "1", "2"]
