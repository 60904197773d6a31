"""JSON and raw bodies, and the limits on what a body may hold beside its image."""

import base64
import json

import pytest

from roiserve.api.http import json_bodies
from testing.seeded import encode, photo
from testing.server_thread import http_scene, image, in_loop

SMALL, LARGE = image(130), encode(photo(900, 700), "BMP")
INFER = "v2/models/gated/infer"


def to_base64(data):
    return base64.b64encode(data).decode()


def infer_request(data, **fields):
    return {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}]} | fields


@pytest.fixture(scope="module")
def s():
    with http_scene(open_gate=True) as s:
        yield s


def test_a_json_body_takes_the_options_whatever_its_type_is_called(s):
    def found(query="", **options):
        body = json.dumps({"image": to_base64(SMALL)} | options)
        return len(s.http.post(f"v1/detect{query}", content=body).json()["detections"])

    (one,) = s.http.post("v1/detect", json={"image": to_base64(SMALL)}).json()["detections"]
    assert one == s.http.post("v1/detect", content=SMALL).json()["detections"][0]
    assert found(model="gated", labels=[one["label"]], max_boxes=None, timeout=1000) == 1
    assert found(min_score=0.95) == found("?min_score=0.95") == 0
    assert found(min_score={one["label"]: 0.5, "*": 0.95}) == 1
    assert found(min_score={one["label"]: 0.95}) == 0


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
def test_base64_is_read_exactly_as_encoders_write_it(data, monkeypatch):
    monkeypatch.setattr(json_bodies, "_STEP_BYTES", 1001)
    lines = base64.encodebytes(data).decode().replace("\n", "\r\n")
    escaped = json.dumps(lines).replace("/", r"\/").replace("+", r"\u002B").replace("=", r"\u003d")
    body = f'{{"a": "\\"", "image": {escaped}, "b": ["c"]}}'.encode()
    reading = json_bodies.read_json(body, json.loads, lambda fields: fields.pop("image"))
    assert in_loop(reading).result() == ({"a": '"', "b": ["c"]}, data)


def test_both_routes_take_a_large_image(s):
    assert s.http.post("v1/detect", json={"image": to_base64(LARGE)}).json()["width"] == 900
    reply = s.http.post(INFER, json=infer_request([to_base64(LARGE)], id="mine")).json()
    assert (reply["id"], reply["parameters"]["width"]) == ("mine", 900)


def test_faulty_json_is_named(s):
    good, long = to_base64(SMALL), "abcd" * 600_000
    for route, body, cause in [
        ("v1/detect", {}, "a string named image"),
        ("v1/detect", {"image": [good]}, "a string named image"),
        ("v1/detect", {"image": good[:-1]}, "padded"),
        ("v1/detect", {"image": f"data:image/png;base64,{good}"}, "data: prefix"),
        ("v1/detect", {"image": good, "label": "red"}, "not 'label'"),
        ("v1/detect", {"image": good, "labels": "red"}, "labels"),
        ("v1/detect", {"image": good, "model": 1}, "model"),
        ("v1/detect", {"image": good, "polygons": True, "boxes_only": True}, "polygons needs"),
        ("v1/detect?tile=0", {"image": good, "tile": 0}, "tile is given more than once"),
        ("v1/detect", {"image": good, "model": long}, "beside its image"),
        ("v1/detect", {"image": long, "model": long}, "beside its image"),
        ("v1/detect", {"image": "ab " * 1_000_000}, "no spaces"),
        (INFER, infer_request(["ab " * 1_000_000]), "no spaces"),
        (INFER, infer_request([good], id=long), "beside its image"),
        (INFER, infer_request([0] * 1_000_000, id="after"), "must be one file"),
        ("v2/repository/index", {"other": long}, "beside its image"),
    ]:
        response = s.http.post(route, json=body)
        assert response.status_code == 400, cause
        assert cause in response.json()["error"]


def test_tritons_raw_binary_request_gets_every_output_in_binary(s):
    header = "inference-header-content-length"
    response = s.http.post(INFER, content=SMALL, headers={header: "0"})
    length = int(response.headers[header])
    outputs = json.loads(response.content[:length])["outputs"]
    assert [one["name"] for one in outputs] == ["boxes", "scores", "labels"]
    sizes = [one["parameters"]["binary_data_size"] for one in outputs]
    assert sum(sizes) == len(response.content) - length
    assert list(memoryview(response.content[length : length + 16]).cast("f")) == [0, 0, 130, 1]
