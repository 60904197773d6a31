"""`detect rtsp://...`, against MediaMTX on loopback. Each wait is for an event, and not a time."""

import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from itertools import count, pairwise

import av
import pytest
from PIL import Image

from roiserve_client import Error
from roiserve_client.cli import run_command, video
from roiserve_common.terminal import redact_passwords
from testing.server_process import PATIENCE, find_program, free_port, running, wait_until
from testing.server_thread import scene

PASSWORD = "hunter2"
DETECT = [sys.executable, "-c", "from roiserve_client.cli import main; main()", "detect"]


class Station:
    """An RTSP server that needs a password, and a camera that can be switched on to feed it."""

    def __init__(self, folder):
        self.port, self._settings = free_port(), folder / "mediamtx.yml"
        self.url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.port}/door"
        self.name = f"rtsp://***@127.0.0.1:{self.port}/door"
        rights = [{"action": "publish"}, {"action": "read"}]
        settings = {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "readTimeout": f"{PATIENCE}s",
            "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": rights}],
            "paths": {"door": {}},
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
        }
        self._settings.write_text(json.dumps(settings))

    @contextmanager
    def on_air(self, size=(64, 48)):
        with (
            running(find_program("mediamtx"), self._settings, port=self.port),
            av.open(self.url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output,
        ):
            options = {"tune": "zerolatency", "g": "5"}
            stream = output.add_stream("libx264", 100, options, width=size[0], height=size[1])
            output.start_encoding()
            off = threading.Event()

            def film():
                for number in count():
                    frame = av.VideoFrame.from_image(Image.new("RGB", size, "grey"))
                    frame.pts = number
                    output.mux(stream.encode(frame))
                    if off.wait(0.01):
                        return

            camera = threading.Thread(target=film)
            camera.start()
            try:
                yield
            finally:
                off.set()
                camera.join()


@pytest.fixture
def station(tmp_path, monkeypatch):
    for limit in ("_OPEN_SECONDS", "_SILENT_SECONDS"):
        monkeypatch.setattr(video.camera, limit, PATIENCE)
    return Station(tmp_path)


@contextmanager
def detecting(folder, *arguments):
    """The command's process, and the files that its output and its errors go to."""
    printed, errors = folder / "printed", folder / "errors"
    with printed.open("w") as stdout, errors.open("w") as stderr:
        process = subprocess.Popen([*DETECT, *arguments], stdout=stdout, stderr=stderr)
    with process:
        try:
            yield process, printed, errors
        finally:
            process.kill()


@pytest.mark.slow
def test_a_camera_is_followed_through_an_outage_until_ctrl_c(station, tmp_path):
    def wait_for(text, file):
        wait_until(lambda: text in file.read_text() or process.poll() is not None)

    with scene(open_gate=True) as s, ExitStack() as later:
        flags = "--json", "--draw", tmp_path / "out", "--server", s.server.address
        with station.on_air((64, 48)):
            process, printed, errors = later.enter_context(detecting(tmp_path, station.url, *flags))
            wait_for('"width": 64', printed)
        wait_for("reconnecting", errors)
        with station.on_air((96, 48)):
            wait_for('"width": 96', printed)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 0

    entries = json.loads(printed.read_text())
    assert {one["file"] for one in entries} == {station.name}
    assert (entries[0]["width"], entries[-1]["width"]) == (64, 96)
    assert all(a["frame"] < b["frame"] for a, b in pairwise(entries))
    assert all(a["seconds"] <= b["seconds"] for a, b in pairwise(entries))
    assert PASSWORD not in printed.read_text() + errors.read_text()
    assert len(list(video.read_frames(tmp_path / "out/camera.mp4"))) == len(entries)


def test_a_slow_caller_gets_the_newest_frame(station):
    camera = video.Camera(station.url)
    with station.on_air(), closing(camera.frames()) as frames:
        first = next(frames)
        wait_until(lambda: camera._count > first.number + 20)
        second = next(frames)
        camera.stop()
        assert list(frames) == []
    assert second.number >= first.number + 20
    assert second.seconds - first.seconds == pytest.approx(
        (second.number - first.number) / 100, abs=0.02
    )


@pytest.mark.slow
def test_a_stop_before_any_frame_leaves_an_empty_list(tmp_path):
    with scene(open_gate=True) as s, socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"rtsp://127.0.0.1:{mute.getsockname()[1]}/door"
        with detecting(tmp_path, url, "--json", "--server", s.server.address) as started:
            process, printed, _ = started
            mute.settimeout(PATIENCE)
            with mute.accept()[0]:
                process.terminate()
                assert process.wait(PATIENCE) == 0
    assert json.loads(printed.read_text()) == []


@pytest.mark.slow
def test_a_wrong_password_is_named_as_the_cause(station):
    with station.on_air(), pytest.raises(Error, match="refused the user's name or password"):
        next(video.Camera(station.url.replace(PASSWORD, "wrong")).frames())


def test_a_camera_that_never_answered_is_an_error(dead_address, capsys):
    url = f"rtsp://admin:{PASSWORD}@{dead_address}/door"
    with scene(open_gate=True) as s:
        assert run_command("roiserve", "detect", [url, "--json", "--server", s.server.address]) == 1
    printed, errors = capsys.readouterr()
    assert json.loads(printed)[0]["error"] == "cannot read the camera: Connection refused"
    assert PASSWORD not in printed + errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("rtsp://admin:{password}@{address}/a photo.jpg", "a command of its own"),
        ("rtsp://127.0.0.1:{password}/#@{address}/a", "write / as %2F"),
        ("http://admin:{password}@{address}/a.jpg", "is a URL"),
        ("--max-boxes rtsp://admin:{password}@{address}/a", "invalid number"),
    ],
)
def test_a_refusal_quotes_no_password(arguments, cause, dead_address, capsys):
    given = arguments.format(password=PASSWORD, address=dead_address).split()
    with pytest.raises((Error, SystemExit)) as refusal:
        run_command("roiserve", "detect", [*given, "--server", dead_address])
    said = f"{refusal.value}{capsys.readouterr().err}"
    assert cause in said
    assert PASSWORD not in said


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://cam:554/live?channel=1", "rtsp://cam:554/live?channel=1"),
        ("rtsp://admin:p@ss:w/rd@cam/live", "rtsp://***@cam/live"),
        (
            "rtsp://cam/user=admin&password=abc&channel=1",
            "rtsp://cam/user=admin&password=***&channel=1",
        ),
        ("rtsp://cam/live?Token=a@b", "rtsp://***"),
        ("rtsp://admin:my-key=1@cam/live", "rtsp://***"),
    ],
)
def test_passwords_are_hidden_wherever_cameras_put_them(url, shown):
    assert redact_passwords(url) == shown
