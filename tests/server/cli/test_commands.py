import json
import subprocess
import sys

import pytest
from PIL import Image

from testing.seeded import encode, photo
from testing.server_process import roiserve, wait_until
from testing.server_thread import scene


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    (folder / "more").mkdir(parents=True)
    photo(200, 150).save(folder / "a[b].png")
    photo(90, 160, seed=1).save(folder / "more" / "a[b].png")
    photo(200, 150, seed=2).save(folder / "z.JPG")
    (folder / "notes.txt").write_text("not a photo")
    (folder / "._z.JPG").write_text("not a photo")
    return folder


def test_detect_prints_a_table(server, client, photos):
    result = roiserve("detect", photos / "a[b].png", "--server", server.address)
    assert result.returncode == 0
    heading, *rows = (line.split() for line in result.stdout.splitlines())
    assert heading == ["file", "label", "score", "x1", "y1", "x2", "y2"]
    expected = client.detect(photos / "a[b].png").detections
    assert [row[:3] for row in rows] == [
        [str(photos / "a[b].png"), one.label, f"{one.score:.2f}"] for one in expected
    ]


def test_detect_prints_json_and_carries_on_past_a_broken_file(server, client, photos):
    (photos / "broken.jpg").write_bytes(encode(photo(99, 99), "JPEG")[:900])
    result = roiserve("detect", photos, "--json", "--min-score=0.2", ROISERVE_SERVER=server.address)
    assert result.returncode == 1
    assert "broken.jpg: the image is damaged" in result.stderr
    first, broken, nested, last = json.loads(result.stdout)
    assert (broken["code"], nested["width"]) == ("INVALID_ARGUMENT", 90)
    assert last["file"] == str(photos / "z.JPG")
    expected = client.detect(photos / "a[b].png", min_score=0.2).detections
    assert [one["label"] for one in first["detections"]] == [one.label for one in expected]
    assert first["detections"][0]["box"] == pytest.approx(expected[0].box, abs=0.02)


@pytest.mark.slow
def test_detect_draws_each_photo_to_a_file_of_its_own(server, client, photos):
    out = photos / "drawn"
    for _ in range(2):  # the second run must not take the first one's pictures for photos
        assert roiserve("detect", photos, "--draw", out, "--server", server.address).returncode == 0
    assert sorted(path.name for path in out.iterdir()) == ["a[b]-2.png", "a[b].png", "z.JPG"]
    box = client.detect(photos / "a[b].png").detections[0].box
    on_edge = (int(box.x1) + 1, int(box.y2) - 1)
    assert Image.open(out / "a[b].png").getpixel(on_edge) != photo(200, 150).getpixel(on_edge)


@pytest.mark.parametrize("folder", [".", "more"])
def test_detect_never_draws_over_a_photo(server, photos, folder):
    source, out = photos / "a[b].png", photos / folder
    before = (out / source.name).read_bytes()
    result = roiserve("detect", source, "--draw", out, "--server", server.address)
    assert "would overwrite" in result.stderr
    assert (out / source.name).read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("command", ["detect", "bench"])
def test_a_missing_server_or_file_gets_one_line(command, dead_address, photos):
    for path, cause in [(photos, "Start one with `roiserve serve`"), (photos / "x", "not exist")]:
        result = roiserve(command, path, "--server", dead_address)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 1
        assert cause in line


@pytest.mark.slow
def test_bench_agrees_with_the_servers_own_counts(server, photos):
    batches = server.metric("roiserve_batch_size_count")
    result = roiserve("bench", photos, "--requests=24", "--json", "--server", server.address)
    batches = server.metric("roiserve_batch_size_count") - batches
    report = json.loads(result.stdout)
    assert (report["answered"], report["failed"]) == (24, {})
    assert report["mean_batch_size"] == pytest.approx(24 / batches)
    assert 0 < report["p50_ms"] <= report["p99_ms"]


@pytest.mark.slow
def test_bench_at_a_rate_does_not_wait_for_answers(photos):
    with scene() as s:
        options = ("--rate=500", "--requests=30", "--concurrency=1", "--server", s.server.address)
        run = s.callers.submit(roiserve, "bench", photos, *options)
        wait_until(lambda: s.service.in_flight == 30)
        s.model.gate.set()
        assert "30 of 30, sent at 500 a second" in run.result().stdout


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_hub")
@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_port_in_use_is_an_error(server, model_folder, flag):
    taken = (server.address if flag == "--port" else server.metrics_url).rpartition(":")[2]
    ports = {"--port": 0, "--metrics-port": 0, flag: taken.removesuffix("/metrics")}
    result = roiserve("serve", model_folder, *(f"{name}={port}" for name, port in ports.items()))
    assert result.returncode == 1
    assert f"pass another {flag}" in result.stderr


def test_the_client_commands_do_not_load_torch():
    script = "import sys, roiserve.cli.main; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_proxy_is_not_used_for_a_local_server(server, photos, dead_address):
    proxy = {"https_proxy": f"http://{dead_address}", "no_proxy": "", "no_grpc_proxy": ""}
    assert roiserve("detect", photos, "--server", server.address, **proxy).returncode == 0


def test_a_picture_that_cannot_be_saved_costs_no_result(server, photos, tmp_path):
    (tmp_path / "out" / "z.JPG").mkdir(parents=True)
    options = ("--json", "--draw", tmp_path / "out", "--server", server.address)
    result = roiserve("detect", photos, *options)
    assert result.returncode == 1
    assert "z.JPG: cannot draw it" in result.stderr
    assert [bool(entry["detections"]) for entry in json.loads(result.stdout)] == [True] * 3
