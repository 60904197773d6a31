"""Help, the start-up log, and what the commands make of odd names and mistaken arguments."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import typer.main

from roiserve.cli.main import app
from roiserve.cli.serve import _local_address
from roiserve.engines.model_sources import sources_in
from roiserve.engines.plan import PlanOptions
from testing.seeded import encode, photo, small_spec, torchvision_whole, write_model
from testing.server_process import (
    PATIENCE,
    ROISERVE,
    STAND_IN,
    roiserve,
    roiserve_here,
    running_server,
)
from testing.server_thread import image, scene

COMMANDS = typer.main.get_command(app).commands
ODD = "a\x1b[2J\nb"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_command_has_plain_help_with_its_flags_and_an_example(command):
    text = roiserve(*command.split(), "--help", COLUMNS="100").stdout
    assert text.lower().startswith(f"usage: roiserve {command}")
    assert re.search(rf"Examples:\n +roiserve {command}", text)
    assert not re.search(r"│|\x1b|None", text)
    for parameter in COMMANDS[command].params if command else ():
        assert all(flag in text for flag in parameter.opts if flag.startswith("--"))


def test_the_version_is_printed():
    assert roiserve("--version").stdout == f"roiserve {version('roiserve')}\n"


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_hub")
@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_start_is_told_and_odd_names_stay_text(spec, tmp_path, log_format):
    folder = write_model(tmp_path / "plain", small_spec(spec.backbone, [ODD, "café"]))
    folder = folder.rename(tmp_path / os.fsdecode(b"m\xff\x1b\n"))
    path = tmp_path / os.fsdecode(b"p\xff\x1b[2J\n.png")
    path.write_bytes(encode(photo(200, 150)))
    with (
        (tmp_path / "log").open("w") as log,
        running_server(
            folder, f"--log-format={log_format}", "--max-batch-size=1", log=log
        ) as server,
    ):
        at = ("--server", server.address)
        runs = [
            roiserve("detect", path, "--min-score=0.01", "--draw", tmp_path / "out", *at),
            roiserve("detect", f"{path}x", *at),
            roiserve("models", *at),
        ]
        metrics = server.scrape()
    assert [run.returncode for run in runs] == [0, 1, 0]
    assert (tmp_path / "out" / path.name).exists()
    assert all(r"p\udcff\x1b[2J\n.png" in row for row in runs[0].stdout.splitlines()[1:])
    assert r"a\x1b[2J\nb" in runs[0].stdout
    assert r'label="a\\x1b[2J\\nb"' in metrics
    lines = (tmp_path / "log").read_text().splitlines()
    assert not any(
        "\x1b" in text for text in (metrics, *lines, *(x.stdout + x.stderr for x in runs))
    )

    if log_format == "json":
        assert all({"time", "level"} <= json.loads(line).keys() for line in lines)
        lines = [json.loads(line)["message"] for line in lines]
    starting, loading, _, loaded = lines[:4]
    assert starting == f"Starting roiserve {version('roiserve')}"
    assert loading == r"Loading m\udcff\x1b\n"
    assert re.search(r"(?s)version \w{12}: 2 classes .*café.*input of up to 128 by 96", loaded)


@pytest.mark.slow
def test_the_addresses_in_json_have_a_time_and_a_level():
    command = [*STAND_IN, "serve", "x", "--port=0", "--metrics-port=0", "--log-format=json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        line = json.loads(server.stdout.readline())
        server.kill()
    assert (list(line), line["level"]) == (["time", "level", "message"], "info")


def test_detect_takes_standard_input_and_a_cap_on_boxes(server, client, tmp_path):
    data = encode(photo(200, 150))
    flags = ["--max-boxes=2", "--min-score=0.01", "--json", "--server", server.address]
    printed = subprocess.check_output(
        [*ROISERVE, "detect", "-", "--draw", tmp_path, *flags], input=data
    )
    (entry,) = json.loads(printed)
    expected = client.detect(data, min_score=0.01).detections[:2]
    assert [one["box"] for one in entry["detections"]] == [pytest.approx(x.box) for x in expected]
    assert entry["file"] == "-"
    assert (tmp_path / "stdin.png").exists()


@pytest.mark.parametrize(
    ("size", "flags", "is_noted"),
    [
        ((500, 300), [], False),
        ((900, 300), [], True),
        ((672, 672), [], True),
        ((900, 300), ["--tile=0"], False),
    ],
)
def test_detect_says_when_tiles_would_help(server, tmp_path, capsys, size, flags, is_noted):
    photo(*size).save(tmp_path / "a.png")
    roiserve_here("detect", tmp_path / "a.png", "--server", server.address, *flags)
    note = "at 1/7 of its size. If its objects are small, try --tile 128."
    assert (note in capsys.readouterr().err) == is_noted


def test_a_url_in_the_wrong_place_is_explained(dead_address, tmp_path):
    url = f"http://{dead_address}/a.jpg"
    assert f"{url} is a URL" in roiserve("detect", url, "--server", dead_address).stderr
    (tmp_path / "a.png").write_bytes(image(10))
    assert "this client speaks gRPC" in roiserve("detect", tmp_path, "--server", url).stderr


@pytest.mark.slow
def test_rows_are_printed_while_later_images_are_still_under_way(tmp_path):
    (tmp_path / "a.png").write_bytes(image(130))
    os.mkfifo(tmp_path / "b.png")  # which cannot be read until this test writes it
    with scene(open_gate=True) as s:
        command = [*ROISERVE, "detect", tmp_path, "--server", s.server.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
            assert run.stdout.readline().startswith(b"file")
            assert b"a.png" in run.stdout.readline()
            run.stdout.close()  # as `head` does
            (tmp_path / "b.png").write_bytes(image(131))
            assert (run.wait(PATIENCE), run.stderr.read()) == (128 + signal.SIGPIPE, b"")


def test_results_are_written_though_nobody_reads_the_rows(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.png").write_bytes(image(130))
    reader, writer = os.pipe()
    os.close(reader)
    with scene(open_gate=True) as s, os.fdopen(writer, "wb") as closed:
        flags = ["--coco", tmp_path / "r.json", "--server", s.server.address]
        subprocess.run([*ROISERVE, "detect", tmp_path, *flags], stdout=closed, check=True)
    assert {row["image_id"] for row in json.loads((tmp_path / "r.json").read_text())} == set("abc")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        [*ROISERVE, "--version"],
        [*ROISERVE, "models"],
        [*ROISERVE, "models", "--json"],
        [sys.executable, "-c", "from roiserve_client.cli import main; main()", "--help"],
    ],
)
def test_buffered_output_that_cannot_be_written_ends_cleanly(command, server):
    def run(output):
        variables = os.environ | {"ROISERVE_SERVER": server.address}
        ended = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, env=variables)
        return ended.returncode, ended.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed, Path("/dev/full").open("wb") as full:
        assert run(closed) == (128 + signal.SIGPIPE, b"")
        assert run(full) == (1, b"error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize(
    ("listening", "called"),
    [
        ("0.0.0.0:1", "localhost:1"),
        ("http://[::]:1/", "http://localhost:1/"),
        ("10.0.0.0:1", "10.0.0.0:1"),
    ],
)
def test_the_hints_give_an_address_that_can_be_called(listening, called):
    assert _local_address(listening) == called


def test_a_folder_keeps_a_name_that_has_an_unusual_space(tmp_path):
    (tmp_path / "猫\u3000犬").mkdir()
    assert [one.name for one in sources_in(tmp_path, PlanOptions())] == ["猫\u3000犬"]


@pytest.mark.slow
def test_an_import_is_written_though_nobody_reads_its_report(tmp_path):
    torch.save(torchvision_whole().state_dict(), tmp_path / "model.pth")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        command = [*ROISERVE, "import", tmp_path / "model.pth", "--out", tmp_path / "out"]
        subprocess.run(command, stdout=closed, check=True)
    assert (tmp_path / "out/model.json").exists()
