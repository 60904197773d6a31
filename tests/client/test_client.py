"""The client's deadlines, retries and folders."""

import asyncio
import json
import math
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from roiserve_client import Client, _async_client, _client, _retries
from roiserve_client._channel_pool import ChannelPool
from roiserve_common.proto import messages
from testing.fake_engine import BREAKS_THE_DEVICE
from testing.server_process import wait_until
from testing.server_thread import fails, image, scene, scripted


def test_every_call_has_a_deadline_unless_it_is_waived(either_client):
    with scripted() as (address, remaining):
        with either_client(address) as client:
            client.detect(b"x")
            client.detect(b"x", timeout=1000)
            client.detect(b"x", timeout=math.inf)
        with either_client(address, timeout=100) as client:
            client.detect(b"x")
    assert remaining[2] > 1e9
    assert [round(remaining[i], -2) for i in (0, 1, 3)] == [300, 1000, 100]


def test_a_client_can_be_handed_to_a_process_pool():
    spawning = multiprocessing.get_context("spawn")
    with scripted() as (address, remaining), Client(address, timeout=1000) as client:
        with ProcessPoolExecutor(1, spawning) as pool:
            assert pool.submit(client.detect, b"x").result().detections == []
        assert round(remaining[0], -2) == 1000


def test_only_unavailable_is_tried_again(either_client):
    codes = ["UNAVAILABLE"] * 3 + ["RESOURCE_EXHAUSTED"]
    with scripted(*codes) as (address, calls), either_client(address, retry_for=60) as client:
        with fails("RESOURCE_EXHAUSTED", "scripted"):
            client.detect(b"x")
        assert len(calls) == 4


@pytest.fixture
def clock(monkeypatch):
    """The clients' clock, which moves only when they sleep. It notes each pause."""
    clock = SimpleNamespace(now=0.0, pauses=[])

    def sleep(seconds):
        clock.pauses.append(seconds)
        clock.now += seconds

    async def sleep_in_loop(seconds):
        sleep(seconds)

    fake_time = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    fake_asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": sleep_in_loop})
    monkeypatch.setattr(_retries, "time", fake_time)
    monkeypatch.setattr(_client, "time", fake_time)
    monkeypatch.setattr(_async_client, "asyncio", fake_asyncio)
    monkeypatch.setattr(_retries.Retries, "timeout", None)  # gRPC would count it in real time
    return clock


@pytest.mark.parametrize("limit", [{"retry_for": 0.5}, {"timeout": 0.5, "retry_for": 60}])
def test_retries_back_off_and_end(either_client, clock, limit):
    with (
        scripted(*["UNAVAILABLE"] * 99) as (address, calls),
        either_client(address, **limit) as client,
        fails("UNAVAILABLE", "scripted"),
    ):
        client.detect(b"x")
    assert len(calls) == len(clock.pauses) + 1
    assert len(clock.pauses) >= 3
    for earlier, pause in enumerate(clock.pauses):
        assert 0.025 * 2**earlier <= pause <= 0.05 * 2**earlier
    assert clock.now < 0.5


def test_patience_returns_after_a_try_that_lasted(clock):
    """An idle stream makes no other progress between two restarts."""
    lost = SimpleNamespace(code=lambda: grpc.StatusCode.UNAVAILABLE, details=str)
    attempts = _retries.Retries("there", timeout=5000, retry_for=3)
    for clock.now in (100, 200, 300):
        assert attempts.pause_after(lost) <= 0.05
    clock.now = 5000
    with fails("DEADLINE_EXCEEDED"):
        attempts.pause_after(lost)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos" / "more").mkdir(parents=True)
    for width in range(120, 130):
        (tmp_path / "photos" / ("more" if width % 2 else "") / f"{width}.png").write_bytes(
            image(width)
        )
    (tmp_path / "photos" / "7.jpg").write_text("broken")
    return tmp_path / "photos"


def test_a_folder_is_sent_a_few_at_a_time(either_client, folder, tmp_path):
    with scene() as s, either_client(s.server.address) as client:
        call = s.callers.submit(
            client.detect_folder, folder, concurrency=3, coco=tmp_path / "r.json"
        )
        wait_until(lambda: s.service.in_flight == 3)
        assert s.callers.submit(lambda: s.service.in_flight).result() == 3
        s.model.gate.set()
        outcomes = call.result()
    assert max(map(len, s.model.batches)) <= 3
    assert outcomes.pop(folder / "7.jpg").code is grpc.StatusCode.INVALID_ARGUMENT
    assert sorted(int(path.stem) for path in outcomes) == list(range(120, 130))
    assert json.loads((tmp_path / "r.json").read_text()) == [
        {"image_id": n, "category_id": 3, "bbox": [0, 0, n, 1], "score": pytest.approx(0.9)}
        for n in (int(path.stem) for path in outcomes)
    ]


def annotations_for(folder, category="red"):
    photos = sorted(folder.rglob("*.*"))
    boxes = [[0, 0, int(path.stem), 1] for path in photos]
    coco = {
        "info": {},
        "images": [{"id": 50 + n, "file_name": f"x\\{p.name}"} for n, p in enumerate(photos)],
        "categories": [{"id": 17, "name": category}],
        "annotations": [
            {
                "id": n + 1,
                "image_id": 50 + n,
                "category_id": 17,
                "bbox": box,
                "area": box[2],
                "iscrowd": 0,
            }
            for n, box in enumerate(boxes)
            if box[2] > 100
        ],
    }
    (folder.parent / "truth.json").write_text(json.dumps(coco), "utf-8")
    return folder.parent / "truth.json"


def test_cocos_own_tools_score_the_results(folder, tmp_path):
    with scene(open_gate=True) as s:
        s.client.detect_folder(
            folder, coco=tmp_path / "r.json", annotations=annotations_for(folder)
        )
    truth = COCO(tmp_path / "truth.json")
    scoring = COCOeval(truth, truth.loadRes(str(tmp_path / "r.json")), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


def test_results_that_cannot_be_written_are_refused_before_any_work(folder, tmp_path):
    out, truth = tmp_path / "r.json", annotations_for(folder, "cat")
    with scene(open_gate=True) as s:
        for settings, cause in [
            ({"coco": tmp_path / "absent" / "r.json"}, "cannot write"),
            ({"coco": truth, "annotations": truth}, "would overwrite"),
            ({"coco": folder / "120.png"}, "named like a photo"),
            ({"annotations": truth}, "no file is named"),
            ({"coco": out, "annotations": truth}, "none of the model's labels"),
            ({"coco": out, "annotations": folder / "7.jpg"}, "as COCO annotations"),
        ]:
            with fails("INVALID_ARGUMENT", cause):
                s.client.detect_folder(folder, **settings)
        (folder / "0120.png").write_bytes(image(120))
        with fails("INVALID_ARGUMENT", "would both be image 120"):
            s.client.detect_folder(folder, coco=out)
        with fails("INVALID_ARGUMENT", "exactly one image for .*0120.png"):
            s.client.detect_folder(folder, coco=out, annotations=truth)
        assert not s.model.batches


def test_photos_of_one_name_get_the_ids_of_their_own_folders(tmp_path):
    names, out = ["a.png", "sub/a.png", "deep/sub/a.png"], tmp_path / "r.json"
    for width, name in enumerate(names, 120):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(image(width))
    images = [{"id": width, "file_name": name} for width, name in enumerate(names, 120)]
    truth = tmp_path / "truth.json"
    truth.write_text(json.dumps({"images": images, "categories": [{"id": 1, "name": "red"}]}))
    with scene(open_gate=True) as s:
        s.client.detect_folder(tmp_path, coco=out, annotations=truth)
    rows = json.loads(out.read_text())
    assert sorted((row["image_id"], row["bbox"][2]) for row in rows) == [
        (n, n) for n in (120, 121, 122)
    ]


def test_a_run_stops_when_the_server_goes_and_keeps_earlier_results(either_client, folder):
    (folder / "0.png").write_bytes(image(BREAKS_THE_DEVICE))
    (out := folder / "r.json").write_text("earlier")
    with scene(open_gate=True) as s, either_client(s.server.address, retry_for=0) as client:
        outcomes = client.detect_folder(folder, concurrency=1, coco=out)
        assert s.server.metric("roiserve_requests_total") == 1
    assert [one.code.name for one in outcomes.values()] == ["UNAVAILABLE"] * 12
    assert out.read_text() == "earlier"


def test_a_terminal_gets_a_progress_bar(folder, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with scene(open_gate=True) as s:
        s.client.detect_folder(folder, progress=False)
        assert not capsys.readouterr().err
        s.client.detect_folder(folder)
    assert "100%" in capsys.readouterr().err


def test_a_stream_that_is_collected_while_a_channel_is_chosen_blocks_nothing():
    stream = ExitStack()

    def connect(is_extra):
        if is_extra:
            stream.close()  # as the garbage collector may, at any allocation
        return Mock()

    pool = ChannelPool(connect)
    pool.learn(pool.first, messages.DetectResponse(front_end=0, front_ends=2))
    stream.enter_context(pool.least_busy())
    chosen = []

    def choose():
        with pool.least_busy() as channel:
            chosen.append(channel)

    threading.Thread(target=choose, daemon=True).start()
    wait_until(lambda: chosen)
    assert chosen[0] is not pool.first
