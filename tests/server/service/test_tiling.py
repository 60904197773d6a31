"""Tiled calls, through every protocol and client."""

import base64
import json
import math
import shutil

import numpy as np
import pytest
from PIL import Image

import roiserve
from roiserve.core.images import Size
from roiserve.images.tiles import inference_crops
from roiserve.service import tiling
from roiserve_client import Client
from roiserve_common.proto import SERVICE, messages
from testing.fake_engine import BREAKS_THE_MODEL, StandIn
from testing.seeded import encode, photo, small_spec
from testing.server_process import assert_same_detections, http_client, roiserve_here, wait_until
from testing.server_thread import fails, image, real_source, scene, skip_time
from testing.squares import OBJECT

PICTURE = photo(420, 300)
PHOTO, LARGE = encode(PICTURE), encode(Image.new("RGB", (1500, 1000)))
PIECES = len(inference_crops(Size(1000, 1500), 128, small_spec(None).preprocessing.sizing))


def send_tiled(s, timeout=None):
    call = s.channel.unary_unary(
        f"/{SERVICE}/Detect",
        messages.DetectRequest.SerializeToString,
        messages.DetectResponse.FromString,
    )
    future = call.future(messages.DetectRequest(image=LARGE, tile=128), timeout)
    wait_until(lambda: s.jobs >= 4 or future.done())
    return future


@pytest.fixture(scope="module")
def result(server):
    with Client(server.address) as client:
        result = client.detect(PHOTO, min_score=0.01, tile=160)
    assert len(result.detections) > 100
    assert (result.width, result.height) == PICTURE.size
    return result


@pytest.mark.slow
def test_every_kind_of_call_gives_the_same_tiled_answer(server, result, either_client, tmp_path):
    (tmp_path / "a.png").write_bytes(PHOTO)
    with either_client(server.address) as client:
        others = [
            client.detect(PICTURE, min_score=0.01, tile=160),
            *client.detect_batch([PHOTO], min_score=0.01, tile=160),
            *client.detect_stream([PHOTO], min_score=0.01, tile=160),
            *client.detect_folder(tmp_path, min_score=0.01, tile=160).values(),
        ]
    for other in others:
        assert_same_detections(other.detections[:5], result.detections[:5])


@pytest.mark.slow
def test_every_protocol_gives_the_same_tiled_answer(server, result, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PHOTO)
    best = pytest.approx(list(result.detections[0].box), abs=0.02)
    flags = ["--server", server.address, "--min-score=0.01", "--tile=160", "--json"]
    assert json.loads(roiserve_here("detect", path, *flags))[0]["detections"][0]["box"] == best
    with http_client(server.http_url) as http:
        by_http = http.post("v1/detect?min_score=0.01&tile=160", content=PHOTO).json()
        data = [base64.b64encode(PHOTO).decode()]
        request = {
            "inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": data}],
            "parameters": {"min_score": 0.01, "tile": 160},
        }
        outputs = http.post("v2/models/seeded/infer", json=request).json()["outputs"]
    assert by_http["detections"][0]["box"] == best
    assert next(one for one in outputs if one["name"] == "boxes")["data"][:4] == best


def test_an_image_that_fits_in_a_tile_is_run_as_usual(client):
    plain, tiled = (client.detect(PHOTO, min_score=0.01, tile=tile) for tile in (None, 500))
    assert tiled == plain


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tile": 31}, "tile must be 0, or from 32"),
        ({"tile": -1}, "tile must be 0, or from 32"),
        ({"tile": 1.5}, "tile must be a whole number"),
        ({"tile": 32}, "3,068 tiles, and the limit is 2,000"),
        ({"tile": 128, "max_boxes": 10_001}, "from 1 to 10000"),
        ({"max_boxes": 101}, "from 1 to 100,"),
    ],
)
def test_what_cannot_be_tiled_is_refused_from_the_header(client, settings, message):
    with fails("INVALID_ARGUMENT", message):
        client.detect(LARGE[:200], **settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["whole", "yolo", "dpm"])
@pytest.mark.usefixtures("seeded_hub")
def test_every_family_runs_in_tiles(folder_of, kind):
    with scene(real_source(folder_of(kind))) as s:
        lowest = s.client.list_models()[0].min_score
        found = s.client.detect(PHOTO, min_score=lowest, tile=260).detections
        plain = s.client.detect(PHOTO, min_score=lowest).detections
        bare = s.client.detect(PHOTO, min_score=lowest, tile=260, boxes_only=True).detections
    assert found
    assert [one.box for one in found] != [one.box for one in plain]
    assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)
    assert_same_detections(bare[:5], found[:5])
    for one in found:
        x1, y1, x2, y2 = one.box
        assert 0 <= x1 <= x2 <= 420
        assert 0 <= y1 <= y2 <= 300
        if kind == "whole":
            rows, columns = np.nonzero(one.mask.to_array())
            assert one.mask.size == (300, 420)
            assert ((x1 - 3 <= columns) & (columns <= x2 + 3)).all()
            assert ((y1 - 3 <= rows) & (rows <= y2 + 3)).all()
            assert all(x1 - 1 <= x <= x2 + 1 and y1 - 1 <= y <= y2 + 1 for x, y, _ in one.keypoints)


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_hub")
def test_a_folder_may_record_a_tile(model_folder, server, client, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "tiled")
    fields = json.loads((folder / "model.json").read_text())
    assert "tile" not in fields
    (folder / "model.json").write_text(json.dumps(fields | {"format_version": 2, "tile": 160}))
    with roiserve.load(folder, precision="fp32") as model:
        assert model.list_models()[0].tile == 160
        for asked, same_as in ((None, 160), (0, None)):
            ours = model.detect(PHOTO, min_score=0.01, tile=asked).detections
            theirs = client.detect(PHOTO, min_score=0.01, tile=same_as).detections
            assert_same_detections(ours[:5], theirs[:5])

    truth = client.detect(PHOTO, min_score=0.01, tile=160).detections[:20]
    (data := tmp_path / "data").mkdir()
    (data / "a.png").write_bytes(PHOTO)
    objects = "".join(OBJECT.format(one.label, *one.box) for one in truth)
    (data / "a.xml").write_text(f"<annotation>{objects}</annotation>")
    runs = [
        [folder, "--precision=fp32"],
        ["seeded", "--server", server.address, "--tile=160"],
        [folder, "--precision=fp32", "--tile=0"],
    ]
    maps = [json.loads(roiserve_here("eval", *run, data, "--json"))["map"] for run in runs]
    assert maps[0] == maps[1] == 100 > maps[2]


@pytest.mark.slow
def test_tiles_go_a_few_at_a_time_and_other_callers_keep_their_turns():
    with scene() as s, Client(s.server.address) as other:
        tiled = send_tiled(s)
        assert s.jobs == 4
        plain = s.callers.submit(other.detect, image(130))
        wait_until(lambda: s.jobs == 5)
        s.model.gate.set()
        assert (plain.result().width, tiled.result().width) == (130, 1500)
        widths = [width for batch in s.model.batches for width in batch]
        assert len(widths) == PIECES + 1
        assert widths.index(130) < 8
        assert s.value("roiserve_admitted_bytes", model="gated") == 0


@pytest.mark.slow
@pytest.mark.parametrize("needs_a_slot", [False, True])
def test_long_tiled_calls_take_turns_with_a_short_one(monkeypatch, needs_a_slot):
    if needs_a_slot:
        monkeypatch.setattr(tiling, "_CONCURRENCY_BY_PIXELS", {math.inf: 4})
        monkeypatch.setattr(tiling, "_MIN_SLICE_SECONDS", 0)
        monkeypatch.setattr(tiling, "_SLICE_TO_DECODE_RATIO", 0)
    busy, quiet = StandIn(), StandIn("quiet")
    with scene(busy, quiet) as s, Client(s.server.address) as other:
        long_calls = [send_tiled(s) for _ in range(4)]
        wait_until(lambda: s.jobs == 16)
        quiet.batches = busy.batches  # one record, in order
        short = s.callers.submit(other.detect, image(400), "quiet", tile=200)
        slots = s.service._tiler._slots[math.inf]
        wait_until(lambda: slots._waiting if needs_a_slot else s.jobs > 16)
        busy.gate.set()
        quiet.gate.set()
        assert short.result().width == 400
        assert len({len(call.result().detections) for call in long_calls}) == 1
        widths = [width for batch in busy.batches for width in batch]
        assert widths.count(128) == 4 * (PIECES - 1)  # none is lost or run twice
        assert widths[: widths.index(200)].count(128) < 2 * PIECES


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_call_that_ends_stops_its_other_tiles(ending):
    with scene() as s:
        call = send_tiled(s, timeout=100)
        if ending == "cancelled":
            call.cancel()
        else:
            skip_time(100)
        wait_until(lambda: call.done() and not s.value("roiserve_requests_in_flight"))
        s.model.gate.set()
        assert s.client.detect(LARGE, tile=1000).width == 1500
        assert sum(batch.count(128) for batch in s.model.batches) <= 3


@pytest.mark.slow
def test_a_tile_that_fails_fails_the_call():
    with scene(open_gate=True) as s:
        with fails("INTERNAL"):
            s.client.detect(LARGE, tile=BREAKS_THE_MODEL)
        assert s.jobs < 12
        with fails("INVALID_ARGUMENT", "truncated"):
            s.client.detect(LARGE[:-400], tile=128)
        assert s.value("roiserve_admitted_bytes", model="gated") == 0
